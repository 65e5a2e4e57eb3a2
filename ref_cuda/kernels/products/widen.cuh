// E4M3 weights stay one byte wide until they are in registers.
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

}  // namespace step5::cuda::kernels
