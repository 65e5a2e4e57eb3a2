// Matrix products: dense, the router's and the experts'. Which kernel does one changes no bit.
#pragma once

#include <span>

#include "ref_cuda/kernels/types.hpp"

namespace step5::cuda::kernels {

enum class WeightFormat { bf16, e4m3, nvfp4 };

/// One matrix in its stored format, or `count` of them at even distances.
struct Matrices {
  WeightFormat format = WeightFormat::bf16;
  Index outputs = 0;
  Operand values{};        ///< the first matrix; for NVFP4, two codes in a byte
  Operand block_scales{};  ///< NVFP4 only
  Index count = 1;
  Index stride = 0;  ///< bytes from one matrix to the next, a multiple of 16
  Index block_scale_stride = 0;
  /// Indexed by expert, never by slot. FP8: [output block, input block]. NVFP4: g.
  const float* scales = nullptr;
  /// Which matrix holds each expert; null if that is its number. The uses of an expert whose slot
  /// is −1 are skipped, and their rows of the result are left as they are.
  const int* slots = nullptr;
  const float* bias = nullptr;  ///< added before the rounding; for one BF16 matrix only
};

struct Projection {
  Matrices weights;
  Bf16* y;  ///< [rows, weights.outputs]
};

/// BF16 rows to multiply.
struct ProductInput {
  Operand x;
  Index rows;
  Index width;
};

/// As many as share one input in a layer.
constexpr int most_projections = 8;

/// Projections of one input, all BF16 or all NVFP4. One with a bias comes alone.
void linear(const Queue& queue, const ProductInput& input, std::span<const Projection> projections);

void router_logits(const Queue& queue, const ProductInput& input, const Matrices& router, float* y);

/// A use is numbered token · slots + slot. It reads row use / per_input, and writes row `use`.
struct Uses {
  Index experts;
  const int* ids;  ///< the expert of each use
  int per_input;
};

/// One projection, or two of the same shape and format that have no `slots`. The input of FP8
/// experts is quantised here.
void expert_linear(const Queue& queue, const ProductInput& input, const Uses& uses,
                   std::span<const Projection> projections);

}  // namespace step5::cuda::kernels
