// One row times an NVFP4 matrix. Widening the matrix first would take longer than the product.
#pragma once

#include "ref_cpu/vector/nvfp4_input.hpp"
#include "ref_cpu/vector/product.hpp"

namespace step5::cpu {

/// The work comes in parts, so that a caller can mix those of several products in one loop.
class Nvfp4Product {
 public:
  /// `matrix` is an expert's number, or 0 if `weight` is no stack. `weight` and `y` must outlive
  /// the product.
  Nvfp4Product(const PanelKernel& kernel, const Weight& weight, Index matrix, std::span<float> y);

  static Index parts_for(Index outputs) { return ceil_div(outputs, nvfp4_panel_outputs); }
  Index parts() const { return parts_for(std::ssize(y_)); }
  /// Without columns if the packed kernel cannot take the part.
  Nvfp4Rows weights_of(Index part) const;
  /// Writes a part's outputs to y, rounded to BF16, and fetches `next` meanwhile. Any thread may
  /// call it.
  void compute(const Nvfp4Input& x, Index part, const Nvfp4Rows& next) const;

 private:
  const PanelKernel& kernel_;
  const Weight& weight_;
  Index first_row_;
  std::span<float> y_;
  Matrix codes_;
  Matrix block_scales_;
  float global_scale_;
};

/// All parts of products that have equally many, across the threads. There is one input for all of
/// them, or one for each.
void compute_all(std::span<const Nvfp4Product> products, std::span<const Nvfp4Input> inputs);

}  // namespace step5::cpu
