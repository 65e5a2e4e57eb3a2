// The vector kernel's contract. panel.cpp is compiled once for each instruction set, so nothing
// here may be an inline function: the linker could pick a copy that this CPU cannot run.
#pragma once

#include <cstdint>

#include "ref_cpu/base/index.hpp"

namespace step5::cpu {

constexpr Index panel_rows = 32;

/// Stands for the exponent of zero: no sum with it can be the largest.
constexpr std::int16_t no_exponent = -1000;

/// The inputs of one dot16 step of one row.
struct Step {
  float values[16];
  std::int16_t exponents[16];
};

/// The exponents of the non-zero operands: −127 for a subnormal, 128 for infinity and NaN.
struct ExponentRange {
  int least;
  int most;
};

/// Up to `panel_rows` rows of inputs, times as many rows of weights as a vector has lanes.
struct Panel {
  const Step* steps;  ///< [step, row]
  ExponentRange input_range;
  Index rows;
  Index columns;

  const void* weights;  ///< [outputs, columns]
  bool weights_are_e4m3;
  Index outputs;

  // Null for one unbroken chain. Otherwise each block of 128 is a chain of its own, scaled by the
  // product of these.
  const float* input_scales;   ///< [row, block]
  const float* weight_scales;  ///< [block]

  float start;  ///< the first accumulator, which is +0 in every product of the model
  float* result;
  Index result_stride;
};

struct Nvfp4Panel;

struct PanelKernel {
  const char* name;
  Index lanes;
  void (*multiply)(const Panel& panel);

  /// False if it cannot, which leaves the work to multiply().
  bool (*multiply_nvfp4)(const Nvfp4Panel& panel);
};

extern const PanelKernel portable_kernel;
extern const PanelKernel avx2_kernel;
extern const PanelKernel avx512_kernel;

}  // namespace step5::cpu
