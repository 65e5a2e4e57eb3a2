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

}  // namespace step5::scalar
