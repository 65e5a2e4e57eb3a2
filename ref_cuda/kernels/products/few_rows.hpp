// Products with as few rows as a decode step has, on Hopper. Each function returns false, having
// queued nothing, if the product is not one for it.
#pragma once

#include "ref_cuda/kernels/products/products.hpp"

namespace step5::cuda::kernels {

constexpr int few_rows = 16;

bool try_few_row_linear(const Queue& queue, const ProductInput& input,
                        std::span<const Projection> projections);
bool try_few_row_router_logits(const Queue& queue, const ProductInput& input,
                               const Matrices& router, float* y);
bool try_few_use_expert_linear(const Queue& queue, const ProductInput& input, const Uses& uses,
                               std::span<const Projection> projections);

/// For NVFP4, where a dense product has one row or each use of an expert is a product of its own.
bool try_one_row_each(const Queue& queue, const ProductInput& input, const Uses& uses,
                      std::span<const Projection> projections);

}  // namespace step5::cuda::kernels
