// E4M3 and NVFP4 weights stay packed until they are in registers.
#pragma once

#include "ref_cuda/kernels/mma.cuh"

namespace step5::cuda::kernels {

/// Where input k must stand to meet its weight. widen() pairs bytes that are two apart, which puts
/// the even ones of each 16 before the odd ones. The order within one dot16 changes no bit.
__device__ inline int widened_place(int k) { return k / 16 * 16 + k % 2 * 8 + k % 16 / 2; }

__device__ inline std::uint32_t fma_bf16_pair(std::uint32_t a, std::uint32_t b, std::uint32_t c) {
  std::uint32_t result;
  asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
  return result;
}

/// decode_e4m3() of bytes 1 and 3, as two BF16 values. A zero may lose its sign.
__device__ inline std::uint32_t widen_odd_bytes(std::uint32_t codes) {
  constexpr std::uint32_t bias_gap = 0x7B807B80;          // 2^120
  constexpr std::uint32_t overflows_at_480 = 0x7B0C7B0C;  // 1.09375 · 2^119
  const std::uint32_t moved = (codes & 0x80008000) | (codes >> 4 & 0x07F007F0);
  const std::uint32_t values = fma_bf16_pair(moved, bias_gap, 0);  // normalises subnormals too
  // The code of NaN has come out as 480. It alone overflows, and infinity times zero is NaN.
  return fma_bf16_pair(fma_bf16_pair(values, overflows_at_480, 0), 0, values);
}

/// The A of the first or the second step in 16 rows of 32 codes.
__device__ inline Fragment widen(const Fragment& codes, int which) {
  const std::uint32_t upper = codes.words[2 * which];
  const std::uint32_t lower = codes.words[2 * which + 1];
  return {widen_odd_bytes(upper << 8), widen_odd_bytes(lower << 8), widen_odd_bytes(upper),
          widen_odd_bytes(lower)};
}

/// The E4M3 scale in one byte of a word, as BF16 in both halves.
__device__ inline std::uint32_t widen_scale(std::uint32_t scales, int byte) {
  return widen_odd_bytes(__byte_perm(scales, 0, 0x1111 * byte));
}

/// The E2M1 codes in the lowest four bits of each half, times BF16 scales. The product is exact.
__device__ inline std::uint32_t widen_nibbles(std::uint32_t codes, std::uint32_t scales) {
  constexpr std::uint32_t bias_gap = 0x7E807E80;  // 2^126
  // Of the code's two copies, one gives the sign and the other the size.
  const std::uint32_t moved = (codes & 0x000F000F) * 0x1040 & 0x81C081C0;
  return fma_bf16_pair(fma_bf16_pair(moved, bias_gap, 0), scales, 0);
}

/// The two E2M1 codes in one byte of a word, times BF16 scales.
__device__ inline std::uint32_t widen_byte(std::uint32_t codes, int byte, std::uint32_t scales) {
  return widen_nibbles(__byte_perm(codes, 0, 0x4440 + byte) * 0x1001, scales);
}

/// The low or the high half of a word, in both halves. The multiplier selects it at no cost.
__device__ inline std::uint32_t twice(std::uint32_t pair, int half) {
  std::uint32_t halves[2];
  asm("{ .reg .b16 low, high; mov.b32 {low, high}, %2; "
      "mov.b32 %0, {low, low}; mov.b32 %1, {high, high}; }"
      : "=r"(halves[0]), "=r"(halves[1])
      : "r"(pair));
  return halves[half];
}

// The fast way for NVFP4: a code's value v is first made the BF16 number (48 + v) · 2^120, which
// differs from the others in its low byte alone. One exact fma then gives v · s.

/// s · 2^−120 and −48 · s, each in both halves.
struct BlockScale {
  std::uint32_t factor;
  std::uint32_t offset;
};

/// Of the E4M3 scales in two neighbouring bytes of a word, s · 2^−120 as BF16. That has the same
/// bits, subnormal or not. No scale is NaN: require_sound_scales() has seen to that.
__device__ inline std::uint32_t scale_factors(std::uint32_t codes, int pair) {
  std::uint32_t sign_extended;
  asm("prmt.b32 %0, %1, 0, %2;"
      : "=r"(sign_extended)
      : "r"(codes), "r"(pair == 0 ? 0x9180 : 0xB3A2));
  return sign_extended << 4 & 0x87F087F0;
}

__device__ inline BlockScale block_scale(std::uint32_t factors, int half) {
  constexpr std::uint32_t minus_bias = 0xFE40FE40;  // −48 · 2^120
  return {twice(factors, half), twice(fma_bf16_pair(factors, minus_bias, 0), half)};
}

/// Each of the low four nibbles picks one of eight bytes, all under 0x80, or zero by its high bit.
__device__ inline std::uint32_t look_up(std::uint64_t table, std::uint32_t nibbles) {
  std::uint32_t bytes;
  asm("prmt.b32 %0, %1, %2, %3;"
      : "=r"(bytes)
      : "r"(static_cast<std::uint32_t>(table)), "r"(static_cast<std::uint32_t>(table >> 32)),
        "r"(nibbles));
  return bytes;
}

/// (48 + v) · 2^120 for each of the four codes in the low half of a word.
__device__ inline uint2 bias_codes(std::uint32_t codes) {
  constexpr std::uint64_t positive = 0x58504C4846444240;  // 0x40 + 4v
  constexpr std::uint64_t negative_backwards = 0x403E3C3A38343028;
  constexpr std::uint32_t high_byte = 0x7E;
  // threadIdx.y is zero. It makes the compiler keep the tables in registers, not make them anew.
  const std::uint32_t bytes =
      look_up(positive ^ threadIdx.y, codes) + look_up(negative_backwards ^ threadIdx.y, ~codes);
  return {__byte_perm(bytes, high_byte, 0x4140), __byte_perm(bytes, high_byte, 0x4342)};
}

/// Makes them this lane's code · s, in the upper or the lower rows of an A.
__device__ inline void scale_codes(uint2 biased, BlockScale scale, Fragment& a, int lower) {
  a.words[lower] = fma_bf16_pair(biased.x, scale.factor, scale.offset);
  a.words[lower + 2] = fma_bf16_pair(biased.y, scale.factor, scale.offset);
}

/// Both, from all of a step's 16 codes, for a B whose inputs stand in order.
__device__ inline void widen_codes(uint2 codes, BlockScale scale, Fragment& a, int lower) {
  const std::uint32_t own = __byte_perm(codes.x, codes.y, 0x40 + 0x11 * (lane_id() % 4));
  scale_codes(bias_codes(own), scale, a, lower);
}

}  // namespace step5::cuda::kernels
