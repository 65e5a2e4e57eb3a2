// A matrix product in FP32. Each sum is one chain of fused multiply-adds in ascending order, so
// every machine gives the same bits, however it cuts the work.
#pragma once

#include "ref_cpu/formats/dtype.hpp"
#include "ref_cpu/fp32/rounding.hpp"

namespace step5::fp32 {

/// Error bounds are sums over the weights' squares and magnitudes.
enum class Form { plain, square, magnitude };

/// The right-hand side, as [output, depth]. Weight (n, k) is finished(stored · its scale).
struct Weights {
  const std::byte* data = nullptr;
  DType type = DType::f32;  ///< F32, BF16 or E4M3
  Index output_stride = 0;  ///< in elements
  Index depth_stride = 1;
  bool swaps_pairs = false;  ///< reads k ^ 1 in place of k

  const float* scales = nullptr;  ///< one for each block of 128 × 128; null for none
  int scale_output_stride = 0;
  int scale_depth_stride = 0;
  Rounding rounding;
  Form form = Form::plain;

  STEP5_HOST_DEVICE bool needs_finishing() const {
    return !rounding.is_none() || form != Form::plain;
  }
  STEP5_HOST_DEVICE float finished(float scaled) const {
    const float w = rounding(scaled);
    return form == Form::plain ? w : form == Form::square ? w * w : fabsf(w);
  }
  STEP5_HOST_DEVICE Index index_of(int n, int k) const {
    return n * output_stride + (swaps_pairs ? k ^ 1 : k) * depth_stride;
  }
  STEP5_HOST_DEVICE float scale_of(int n, int k) const {
    if (scales == nullptr) return 1;
    return scales[n / fp8_block * scale_output_stride + k / fp8_block * scale_depth_stride];
  }
};

/// y[row][n] = Σ x[row][k] · w(n, k), for some consecutive rows of a batch's lists.
struct Product {
  Index first_row = 0;
  int rows = 0;
  int outputs = 0;
  int depth = 0;
  Weights w;
};

}  // namespace step5::fp32
