#pragma once

#include <span>
#include <vector>

namespace step5::scalar {

/// An FP8 expert's input: E4M3 values, and a scale for each block of 128.
struct QuantizedRow {
  std::vector<float> values;
  std::vector<float> scales;
};

QuantizedRow quantize(std::span<const float> x);

/// Σ x·w with a fresh chain for each block of 128, joined by acc = fma(chain, scale, acc).
float blockwise_chain(std::span<const float> x, std::span<const float> w,
                      std::span<const float> scales);

}  // namespace step5::scalar
