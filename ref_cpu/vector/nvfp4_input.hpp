#pragma once

#include <span>
#include <vector>

#include "ref_cpu/vector/nvfp4_panel.hpp"

namespace step5::cpu {

/// A row of BF16 values, made ready for any number of NVFP4 products.
struct Nvfp4Input {
  /// `x` must outlive it.
  explicit Nvfp4Input(std::span<const float> x);

  std::span<const float> values;
  std::vector<Nvfp4Step> steps;  ///< empty if the packed kernel cannot take the row
};

}  // namespace step5::cpu
