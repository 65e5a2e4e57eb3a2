// Rounding to any narrow format, and the seeded noise that stands for another order of operations.
#pragma once

#include "ref_cpu/formats/numbers.hpp"

namespace step5::fp32 {

/// A float format of at most 22 digits. The default is FP32 itself, which changes nothing.
struct Rounding {
  int digits = 24;
  int min_exponent = -126;
  float saturation = HUGE_VALF;

  STEP5_HOST_DEVICE bool is_none() const { return digits == 24; }

  /// The grid's spacing at x, or the smallest normal number.
  STEP5_HOST_DEVICE float step(float x) const {
    const int field = static_cast<int>(bits_of(x) >> 23 & 0xFF);
    const int lowest = min_exponent + 127;
    const int of_step = (field > lowest ? field : lowest) - digits + 1;
    return float_from(static_cast<std::uint32_t>(of_step > 1 ? of_step : 1) << 23);
  }

  /// To nearest, ties to even.
  STEP5_HOST_DEVICE float operator()(float x) const {
    const float to_integer = 0x1.8p23F * step(x);
    const float nearest = to_integer < 0x1p127F ? (x + to_integer) - to_integer : x;
    const float capped = nearest > saturation ? saturation : nearest;
    return is_none() ? x : (capped < -saturation ? -saturation : capped);
  }
};

/// Uniform in ±1. It is a function of the value, so equal inputs get equal errors, as in a real
/// port: a repeated token must not look like independent evidence.
STEP5_HOST_DEVICE inline float jitter(std::uint32_t key, int column, float value) {
  std::uint32_t h = (bits_of(value) ^ key) + static_cast<std::uint32_t>(column) * 0x9E3779B9U;
  h = (h ^ h >> 16) * 0x85EBCA6BU;
  h = (h ^ h >> 13) * 0xC2B2AE35U;
  return static_cast<float>(static_cast<std::int32_t>(h ^ h >> 16)) * 0x1p-31F;
}

/// An error that is spread evenly over ±(relative · |value| + spread · the row's mean magnitude).
struct Shake {
  std::uint32_t key = 0;
  float relative = 0;
  float spread = 0;
  float shrink = 0;  ///< the share that truncation takes off every value

  STEP5_HOST_DEVICE float operator()(int column, float value, float typical = 0) const {
    const float reach = relative * fabsf(value) + spread * typical;
    return value + (jitter(key, column, value) * reach - shrink * value);
  }
};

}  // namespace step5::fp32
