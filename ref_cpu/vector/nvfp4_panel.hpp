// The contract of the vector kernel that multiplies one row by NVFP4 weights as they are stored.
// As in panel.hpp, nothing here may be an inline function.
#pragma once

#include <cstdint>

#include "ref_cpu/base/index.hpp"

namespace step5::cpu {

/// A row must be a whole number of these. They have 32 bytes of block scales.
constexpr Index nvfp4_run = 512;

constexpr Index nvfp4_panel_outputs = 64;

// Within these exponents of the inputs no step overflows or underflows, and a sum with
// `no_byte_exponent` stays below every other.
constexpr int least_nvfp4_input = -60;
constexpr int most_nvfp4_input = 40;
constexpr std::int8_t no_byte_exponent = -128;

/// One row of inputs, times `nvfp4_panel_outputs` rows of weights.
struct Nvfp4Panel {
  const float* inputs;
  /// For each eight inputs, the exponents of the even ones and then those of the odd ones.
  const std::int8_t* exponents;
  Index columns;

  const std::uint8_t* codes;         ///< [outputs, columns / 2]
  const std::uint8_t* block_scales;  ///< [outputs, columns / 16]
  float* result;
};

}  // namespace step5::cpu
