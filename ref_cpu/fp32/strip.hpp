// The inner loop of the host's products. strip.cpp is compiled once for each instruction set, so
// nothing here may be an inline function.
#pragma once

#include "ref_cpu/base/index.hpp"

namespace step5::fp32 {

constexpr Index strip_outputs = 12;
constexpr Index strip_depth = 512;
/// Inputs are packed in panels, as [depth, panel_width], so that a vector holds several rows.
constexpr Index panel_width = 16;

/// Continues the sums of a few outputs, for every row.
struct Strip {
  const float* weights;  ///< [strip_outputs, strip_depth]
  Index depth;
  const float* inputs;  ///< the first panel
  Index panel_stride;
  Index panels;
  float* sums;  ///< [strip_outputs, panels · panel_width]
};

void portable_kernel(const Strip& strip);
void avx2_kernel(const Strip& strip);
void avx512_kernel(const Strip& strip);

}  // namespace step5::fp32
