// One row times an NVFP4 matrix. Widening the matrix first would take longer than the product.
#pragma once

#include "ref_cpu/vector/product.hpp"

namespace step5::cpu {

/// The work comes in parts, so that a caller can mix those of several products in one loop.
class Nvfp4Product {
 public:
  /// `matrix` is an expert's number, or 0 if `weight` is no stack. `weight`, `x` and `y` must
  /// outlive the product.
  Nvfp4Product(const PanelKernel& kernel, const Weight& weight, Index matrix,
               std::span<const float> x, std::span<float> y);

  Index parts() const;
  /// Writes a part's outputs to y, rounded to BF16. Any thread may call it.
  void compute(Index part) const;

 private:
  bool multiply_packed(Index first, std::span<float> sums) const;

  const PanelKernel& kernel_;
  const Weight& weight_;
  Index first_row_;
  std::span<const float> x_;
  std::span<float> y_;
  Matrix codes_;
  Matrix block_scales_;
  float global_scale_;
  std::vector<std::int8_t> exponents_;  // as in Nvfp4Panel; empty if that cannot take x
};

/// All parts of products that have equally many, across the threads.
void compute_all(std::span<const Nvfp4Product> products);

}  // namespace step5::cpu
