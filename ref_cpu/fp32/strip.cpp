// The build compiles this file once for each instruction set, and names the result STEP5_KERNEL.
#include "ref_cpu/fp32/strip.hpp"

#include "ref_cpu/vector/lanes.hpp"

namespace step5::fp32 {
namespace {

using cpu::Floats;
using cpu::lanes;

/// As many as leave the sums in registers, at two vectors each.
constexpr Index outputs_at_once = lanes == 16 ? strip_outputs : strip_outputs / 2;

[[gnu::always_inline]] inline Floats multiply_add(Floats x, float w, Floats sum) {
#if defined(__AVX512BW__)
  return _mm512_fmadd_ps(x, _mm512_set1_ps(w), sum);
#elif defined(__AVX2__)
  return _mm256_fmadd_ps(x, _mm256_set1_ps(w), sum);
#else
  for (int lane = 0; lane < lanes; ++lane) sum[lane] = __builtin_fmaf(x[lane], w, sum[lane]);
  return sum;
#endif
}

template <Index Vectors>
void continue_sums(const Strip& strip, Index first_output, Index first_row) {
  const Index rows = strip.panels * panel_width;
  const float* weights = strip.weights + first_output * strip_depth;
  float* stored = strip.sums + first_output * rows + first_row;
  const float* inputs[Vectors];
  Floats sums[outputs_at_once][Vectors];
  for (Index v = 0; v < Vectors; ++v) {
    const Index row = first_row + v * lanes;
    inputs[v] = strip.inputs + row / panel_width * strip.panel_stride + row % panel_width;
#pragma GCC unroll 12
    for (Index n = 0; n < outputs_at_once; ++n) {
      std::memcpy(&sums[n][v], stored + n * rows + v * lanes, sizeof(Floats));
    }
  }
  for (Index k = 0; k < strip.depth; ++k) {
    Floats x[Vectors];
    for (Index v = 0; v < Vectors; ++v) {
      std::memcpy(&x[v], inputs[v] + k * panel_width, sizeof(Floats));
    }
#pragma GCC unroll 12
    for (Index n = 0; n < outputs_at_once; ++n) {
      for (Index v = 0; v < Vectors; ++v) {
        sums[n][v] = multiply_add(x[v], weights[n * strip_depth + k], sums[n][v]);
      }
    }
  }
#pragma GCC unroll 12
  for (Index n = 0; n < outputs_at_once; ++n) {
    for (Index v = 0; v < Vectors; ++v) {
      std::memcpy(stored + n * rows + v * lanes, &sums[n][v], sizeof(Floats));
    }
  }
}

}  // namespace

void STEP5_KERNEL(const Strip& strip) {
  const Index rows = strip.panels * panel_width;
  for (Index row = 0; row < rows; row += Index{2} * lanes) {
    for (Index output = 0; output < strip_outputs; output += outputs_at_once) {
      rows - row > lanes ? continue_sums<2>(strip, output, row)
                         : continue_sums<1>(strip, output, row);
    }
  }
}

}  // namespace step5::fp32
