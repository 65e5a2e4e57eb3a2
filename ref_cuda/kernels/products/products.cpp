// Gives each product to the fastest kernel that can do it.
#include "ref_cuda/kernels/products/products.hpp"

#include "ref_cuda/kernels/products/few_rows.hpp"
#include "ref_cuda/kernels/products/general.hpp"
#include "ref_cuda/kernels/products/many_rows.hpp"

namespace step5::cuda::kernels {

void linear(const Queue& queue, const ProductInput& input,
            std::span<const Projection> projections) {
  const bool has_bias = projections.front().weights.bias != nullptr;
  if (!has_bias && try_few_row_linear(queue, input, projections)) return;
  if (try_many_row_linear(queue, input, projections)) return;
  for (const Projection& projection : projections) general_linear(queue, input, projection);
}

void router_logits(const Queue& queue, const ProductInput& input, const Matrices& router,
                   float* y) {
  if (try_few_row_router_logits(queue, input, router, y)) return;
  if (try_many_row_router_logits(queue, input, router, y)) return;
  general_router_logits(queue, input, router, y);
}

void expert_linear(const Queue& queue, const ProductInput& input, const Uses& uses,
                   std::span<const Projection> projections) {
  if (try_few_use_expert_linear(queue, input, uses, projections)) return;
  if (try_many_use_expert_linear(queue, input, uses, projections)) return;
  for (const Projection& projection : projections) {
    general_expert_linear(queue, input, uses, projection);
  }
}

}  // namespace step5::cuda::kernels
