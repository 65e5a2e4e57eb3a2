// NVFP4 in NVIDIA ModelOpt's layout. A weight is code · s · g: an E2M1 code, an E4M3 scale for
// each block of 16, and an FP32 scale for the whole matrix. Two codes share a byte, the even one
// in the low nibble.
#pragma once

#include <cstdint>
#include <span>

#include "ref_cpu/base/index.hpp"

namespace step5 {

constexpr Index nvfp4_block = 16;

/// g for a matrix whose largest |w| is given. It is 1 where the quotient is zero.
float nvfp4_global_scale(float largest_magnitude);

/// What quantising did to some weights.
struct QuantizationError {
  double signal = 0;  ///< Σ w²
  double noise = 0;   ///< Σ (w − code · s · g)²
  float largest = 0;  ///< of |w − code · s · g|

  void include(const QuantizationError& other);
  /// √(noise / signal), or zero for zeros.
  double relative() const;
};

/// Quantises whole blocks of finite weights, to w.size() / 2 bytes and w.size() / 16 scales.
QuantizationError quantize_nvfp4(std::span<const float> w, float global_scale, std::uint8_t* codes,
                                 std::uint8_t* block_scales);

/// Writes code · s as BF16, which holds it exactly, for each block that has a scale.
void widen_nvfp4(const std::uint8_t* codes, std::span<const std::uint8_t> block_scales,
                 std::uint16_t* widened);

}  // namespace step5
