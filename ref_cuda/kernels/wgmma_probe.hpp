// Single dot16 steps in each form of wgmma that kernels use, for the start-up probe.
#pragma once

#include "ref_cuda/kernels/types.hpp"

namespace step5::cuda::kernels {

/// Where A comes from. For `fp16_registers`, both operands must be E4M3 values.
enum class WgmmaForm { shared, registers, fp16_registers };

/// Like dot16_steps(). Only where Queue::hopper is set.
void wgmma_steps(const Queue& queue, WgmmaForm form, const float* acc, const Bf16* a, const Bf16* b,
                 Index count, float* y);

}  // namespace step5::cuda::kernels
