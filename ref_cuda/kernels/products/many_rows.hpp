// Products with as many rows as a prefill has, on Hopper. Each function returns false, having
// queued nothing, if the product is not one for it.
#pragma once

#include "ref_cuda/kernels/products/products.hpp"

namespace step5::cuda::kernels {

bool try_many_row_linear(const Queue& queue, const ProductInput& input,
                         std::span<const Projection> projections);
bool try_many_row_router_logits(const Queue& queue, const ProductInput& input,
                                const Matrices& router, float* y);
bool try_many_use_expert_linear(const Queue& queue, const ProductInput& input, const Uses& uses,
                                std::span<const Projection> projections);

/// What all need: their results leave in whole chunks.
inline bool can_store_chunks(const Queue& queue, const ProductInput& input,
                             std::span<const Projection> projections) {
  for (const auto& [weights, y] : projections) {
    if (weights.outputs == 0 || weights.outputs * sizeof(Bf16) % chunk_bytes != 0) return false;
    if (reinterpret_cast<std::uintptr_t>(y) % chunk_bytes != 0) return false;
  }
  return queue.hopper && input.width > 0 && !projections.empty();
}

}  // namespace step5::cuda::kernels
