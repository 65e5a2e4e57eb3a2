// The project's own exp and sigmoid. They use correctly rounded operations only, so the host and
// the device agree, and no stored hash depends on a C library.
#pragma once

#include "ref_cpu/formats/numbers.hpp"

namespace step5 {

/// e^x where that is a normal number.
STEP5_HOST_DEVICE inline float exponential_in_range(float x) {
  // Floats near 1.5 · 2^23 are integers, so the sum holds n = round(x / ln 2) in its low bits.
  constexpr float to_integer = 0x1.8p23F;
  const float shifted = fmaf(x, 0x1.715476p0F, to_integer);
  const float n = shifted - to_integer;
  const float r = fmaf(n, 0x1.05c610p-29F, fmaf(n, -0x1.62e430p-1F, x));  // x − n · ln 2

  float p = 0x1.6a2434p-10F;  // a minimax fit of e^r for |r| ≤ ln 2 / 2
  p = fmaf(p, r, 0x1.1239e2p-7F);
  p = fmaf(p, r, 0x1.5558f2p-5F);
  p = fmaf(p, r, 0x1.555492p-3F);
  p = fmaf(p, r, 0x1.fffffcp-2F);
  p = fmaf(p, r, 1.0F);
  p = fmaf(p, r, 1.0F);

  return float_from(bits_of(p) + (bits_of(shifted) << 23));
}

/// e^x, within one ulp. Zero below −87, where the result would soon be subnormal.
STEP5_HOST_DEVICE inline float exponential(float x) {
  const float e = exponential_in_range(x);
  if (x < -87.0F) return 0.0F;
  if (!(x < 0x1.62e430p6F)) return x + infinity();  // overflow, or NaN
  return e;
}

STEP5_HOST_DEVICE inline float sigmoid(float x) { return 1.0F / (1.0F + exponential(-x)); }

}  // namespace step5
