// One tensor-core step (mma.sync.m16n8k16 on Hopper), computed exactly with integers.
#pragma once

#include <cstdint>

#include "ref_cpu/formats/numbers.hpp"

namespace step5 {

constexpr Index dot16_width = 16;

namespace dot16_detail {

/// The number sign · significand · 2^(exponent − 23). The significand need not be normalised.
struct Term {
  int sign;
  int exponent;
  std::uint32_t significand;
};

STEP5_HOST_DEVICE inline Term split(float x) {
  const std::uint32_t bits = bits_of(x);
  const int field = static_cast<int>(bits >> 23 & 0xFF);
  return {1 - 2 * static_cast<int>(bits >> 31), field == 0 ? -126 : field - 127,
          (bits & 0x7FFFFF) | (field == 0 ? 0U : 0x800000U)};
}

/// The exact product of two BF16 values. Its exponent is the plain sum of theirs.
STEP5_HOST_DEVICE inline Term multiply(Term a, Term b) {
  return {a.sign * b.sign, a.exponent + b.exponent,
          (a.significand >> 16) * (b.significand >> 16) << 9};
}

/// The term in units of 2^(top − 25), truncated toward zero.
STEP5_HOST_DEVICE inline int align(Term term, int top) {
  const int gap = top - term.exponent;
  const int units = static_cast<int>(term.significand << 2) >> (gap >= 0 && gap < 31 ? gap : 31);
  return units * term.sign;
}

STEP5_HOST_DEVICE inline int highest_bit(std::int64_t positive) {
#ifdef __CUDA_ARCH__
  return 63 - __clzll(positive);
#else
  return 63 - __builtin_clzll(positive);
#endif
}

/// units · 2^(top − 25), truncated toward zero to FP32.
STEP5_HOST_DEVICE inline float truncate(std::int64_t units, int top) {
  const std::uint32_t sign = units < 0 ? 0x80000000 : 0;
  const std::int64_t size = units < 0 ? -units : units;
  if (size == 0) return 0.0F;
  const int leading = top - 25 + highest_bit(size);
  if (leading >= 128) return float_from(sign | 0x7F800000);

  const int exponent = leading < -126 ? -126 : leading;
  const int excess = (exponent - 23) - (top - 25);
  const auto significand =
      static_cast<std::uint32_t>(excess > 0 ? size >> excess : size << -excess);
  if (significand == 0) return 0.0F;
  return float_from(sign | ((static_cast<std::uint32_t>(exponent + 126) << 23) + significand));
}

/// What the infinities and NaNs among the operands add up to, by the usual rules.
STEP5_HOST_DEVICE inline float sum_of_non_finite(float acc, const float* a, const float* b) {
  float sum = is_finite(acc) ? 0.0F : acc;
  for (int k = 0; k < dot16_width; ++k) {
    if (!is_finite(a[k]) || !is_finite(b[k])) sum += a[k] * b[k];
  }
  return is_nan(sum) ? canonical_nan() : sum;
}

}  // namespace dot16_detail

/// acc + Σ a[k]·b[k] over 16 BF16 values each, rounded as the hardware rounds it.
STEP5_HOST_DEVICE inline float dot16(float acc, const float* a, const float* b) {
  using namespace dot16_detail;

  int non_finite = !is_finite(acc);
  for (int k = 0; k < dot16_width; ++k) non_finite += !is_finite(a[k]) + !is_finite(b[k]);
  if (non_finite > 0) return sum_of_non_finite(acc, a, b);

  Term terms[dot16_width + 1];
  for (int k = 0; k < dot16_width; ++k) terms[k] = multiply(split(a[k]), split(b[k]));
  terms[dot16_width] = split(acc);

  int top = -133;
  for (const Term& term : terms) {
    const int exponent = term.significand != 0 ? term.exponent : -133;
    top = exponent > top ? exponent : top;
  }

  std::int64_t units = 0;
  for (const Term& term : terms) units += align(term, top);
  return truncate(units, top);
}

/// Σ a[k]·b[k]: dot16 over ascending k from +0, with zeros after the end.
STEP5_HOST_DEVICE inline float chain(const float* a, const float* b, Index count) {
  float acc = 0.0F;
  Index k = 0;
  for (; k + dot16_width <= count; k += dot16_width) acc = dot16(acc, a + k, b + k);
  if (k == count) return acc;

  float a_tail[dot16_width] = {};
  float b_tail[dot16_width] = {};
  for (int i = 0; k + i < count; ++i) {
    a_tail[i] = a[k + i];
    b_tail[i] = b[k + i];
  }
  return dot16(acc, a_tail, b_tail);
}

}  // namespace step5
