// Products of any shape on any device, emulated too.
#pragma once

#include "ref_cuda/kernels/products/products.hpp"

namespace step5::cuda::kernels {

void general_linear(const Queue& queue, const ProductInput& input, const Projection& projection);
void general_router_logits(const Queue& queue, const ProductInput& input, const Matrices& router,
                           float* y);
void general_expert_linear(const Queue& queue, const ProductInput& input, const Uses& uses,
                           const Projection& projection);

}  // namespace step5::cuda::kernels
