// The contract of the vector kernel that multiplies one row by NVFP4 weights as they are stored.
// As in panel.hpp, nothing here may be an inline function.
#pragma once

#include <cstdint>

#include "ref_cpu/base/index.hpp"

namespace step5::cpu {

/// A row must be a whole number of these. They have 32 bytes of block scales.
constexpr Index nvfp4_run = 512;

constexpr Index nvfp4_panel_outputs = 64;

/// The 16 inputs of a dot16 step. Of each eight, the arrays hold the even ones and then the odd
/// ones, which is how bytes of codes come apart.
struct Nvfp4Step {
  /// A size of 1 or 1.5 times a power of two has a rank, which goes up by one from each to the
  /// next. These are the ranks of the inputs' powers of two, or `no_rank`.
  std::int8_t ranks[16];
  /// The input is (256 · high + low) · quantum. Both are 0 for one that is no such multiple.
  std::int8_t high[16];
  std::int8_t low[16];

  float quantum;
  std::int32_t sum;        ///< of the multiples
  std::uint32_t too_fine;  ///< a bit for each input that is no multiple, in the row's order
  float rank_origin;       ///< the size with rank 0
};

/// Stands for zero: a sum with it is negative, and one of two other ranks is not.
constexpr std::int8_t no_rank = -128;
constexpr int most_input_rank = 120;

/// `nvfp4_panel_outputs` rows of weights.
struct Nvfp4Rows {
  const std::uint8_t* codes;         ///< [outputs, columns / 2]
  const std::uint8_t* block_scales;  ///< [outputs, columns / 16]
  Index columns;
};

struct Nvfp4Panel {
  const float* inputs;
  const Nvfp4Step* steps;
  Nvfp4Rows weights;
  /// What this thread will multiply next, if that has columns. A panel's rows are too many streams
  /// for the hardware to follow, so they are fetched ahead, in the order in which they lie.
  Nvfp4Rows next;
  float* result;
};

}  // namespace step5::cpu
