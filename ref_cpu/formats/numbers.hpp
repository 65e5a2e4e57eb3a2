// BF16, E4M3 and E2M1. Narrow values travel as floats, which hold all three exactly.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>

#include "ref_cpu/base/index.hpp"

namespace step5 {

STEP5_HOST_DEVICE inline std::uint32_t bits_of(float x) {
  std::uint32_t bits;
  memcpy(&bits, &x, sizeof bits);
  return bits;
}

STEP5_HOST_DEVICE inline float float_from(std::uint32_t bits) {
  float x;
  memcpy(&x, &bits, sizeof x);
  return x;
}

/// The one NaN that is stored and hashed. Processors differ in the NaNs they make.
constexpr std::uint32_t canonical_nan_bits = 0x7FC00000;

STEP5_HOST_DEVICE inline float canonical_nan() { return float_from(canonical_nan_bits); }
STEP5_HOST_DEVICE inline float infinity() { return float_from(0x7F800000); }
STEP5_HOST_DEVICE inline bool is_nan(float x) { return (bits_of(x) & 0x7FFFFFFF) > 0x7F800000; }
STEP5_HOST_DEVICE inline bool is_finite(float x) { return (bits_of(x) & 0x7FFFFFFF) < 0x7F800000; }

// A NaN operand gives NaN. Of two equal operands, such as −0 and +0, the second is returned.
STEP5_HOST_DEVICE inline float maximum(float a, float b) { return a > b || is_nan(a) ? a : b; }
STEP5_HOST_DEVICE inline float minimum(float a, float b) { return a < b || is_nan(a) ? a : b; }
STEP5_HOST_DEVICE inline float clamp(float x, float low, float high) {
  return minimum(maximum(x, low), high);
}

/// bits / 2^dropped, to nearest with ties to even.
STEP5_HOST_DEVICE inline std::uint32_t shift_to_nearest(std::uint32_t bits, int dropped) {
  return (bits + (1U << (dropped - 1)) - 1 + (bits >> dropped & 1)) >> dropped;
}

// BF16: the upper half of an FP32.

STEP5_HOST_DEVICE inline std::uint16_t encode_bf16(float x) {
  return static_cast<std::uint16_t>(is_nan(x) ? canonical_nan_bits >> 16
                                              : shift_to_nearest(bits_of(x), 16));
}

STEP5_HOST_DEVICE inline float decode_bf16(std::uint16_t code) {
  return float_from(static_cast<std::uint32_t>(code) << 16);
}

/// Rounds to BF16, ties to even.
STEP5_HOST_DEVICE inline float bf(float x) { return decode_bf16(encode_bf16(x)); }

// E4M3: bias 7, subnormals in steps of 2^−9, no infinities, and NaN at 0x7F.

constexpr float e4m3_max = 448.0F;

STEP5_HOST_DEVICE inline std::uint8_t encode_e4m3(float x) {
  const float size = minimum(fabsf(x), e4m3_max);
  // Floats from 2^14 up are spaced 2^−9 apart, so this addition rounds to a subnormal's code.
  const std::uint32_t subnormal = bits_of(size + 0x1p14F) - bits_of(0x1p14F);
  const std::uint32_t normal = shift_to_nearest(bits_of(size), 20) - ((127 - 7) << 3);
  const std::uint32_t code = (bits_of(x) >> 24 & 0x80) | (size < 0x1p-6F ? subnormal : normal);
  return static_cast<std::uint8_t>(is_nan(x) ? 0x7F : code);
}

STEP5_HOST_DEVICE inline float decode_e4m3(std::uint8_t code) {
  const int size = code & 0x7F;
  const std::uint32_t subnormal = bits_of(static_cast<float>(size) * 0x1p-9F);
  const std::uint32_t normal = (size + ((127 - 7) << 3)) << 20;
  const std::uint32_t bits = (code & 0x80U) << 24 | (size < 8 ? subnormal : normal);
  return float_from(size == 0x7F ? canonical_nan_bits : bits);
}

/// Rounds to E4M3, ties to even, saturating at ±448.
STEP5_HOST_DEVICE inline float fp8(float x) { return decode_e4m3(encode_e4m3(x)); }

// E2M1, the code of NVFP4: ±{0, 0.5, 1, 1.5, 2, 3, 4, 6}.

STEP5_HOST_DEVICE inline float decode_e2m1(std::uint8_t code) {
  const int size = code & 7;
  const int halves = size < 2 ? size : (2 + (size & 1)) << (size / 2 - 1);
  return ((code & 8) != 0 ? -0.5F : 0.5F) * static_cast<float>(halves);
}

/// To nearest, ties to the even code, saturating. The format has no NaN, which becomes zero.
STEP5_HOST_DEVICE inline std::uint8_t encode_e2m1(float x) {
  const float size = fabsf(x);
  int code = 0;
  for (; code < 7; ++code) {
    const float midpoint = (decode_e2m1(code) + decode_e2m1(code + 1)) / 2;
    const bool rounds_up = size > midpoint || (size == midpoint && code % 2 == 1);
    if (!rounds_up) break;
  }
  return static_cast<std::uint8_t>(code | (x < 0 ? 8 : 0));
}

// FP8 experts quantise their inputs too, in blocks that match the weights' scales.

constexpr Index fp8_block = 128;

STEP5_HOST_DEVICE inline float activation_scale(float largest_magnitude) {
  return maximum(largest_magnitude, 1e-10F) * (1.0F / e4m3_max);
}

STEP5_HOST_DEVICE inline float quantize_activation(float x, float scale) {
  return fp8(x * (1.0F / scale));
}

}  // namespace step5
