// What surrounds the experts' products: choosing experts, and adding up their outputs.
#include "ref_cuda/kernels/launch.cuh"

namespace step5::cuda::kernels {
namespace {

/// Higher for a better score, then for a lower id. No two are equal, whatever the scores are.
__device__ std::uint64_t rank_of(float score, int expert) {
  return std::uint64_t{radix_key(score)} << 32 | ~static_cast<std::uint32_t>(expert);
}

/// A warp for each row. Each slot takes the best rank below the previous slot's.
__global__ void top_experts_kernel(Router router, RowPositions rows, Alarm alarm, int* ids) {
  begin_kernel();
  float* scores = &shared_memory<float>();  // each lane reads only what it wrote
  const Index row = blockIdx.x;
  const int experts = static_cast<int>(router.experts);
#pragma unroll 4
  for (int expert = lane_id(); expert < experts; expert += warp_size) {
    scores[expert] = sigmoid(router.logits[row * experts + expert]) + router.bias[expert];
  }
  for (int expert = lane_id(); expert < experts; expert += warp_size) {
    require_finite(scores[expert], rows[row], alarm);
  }

  std::uint64_t previous = 0;
  for (int slot = 0; slot < router.slots; ++slot) {
    std::uint64_t best = 0;
    for (int expert = lane_id(); expert < experts; expert += warp_size) {
      const std::uint64_t rank = rank_of(scores[expert], expert);
      if ((slot == 0 || rank < previous) && rank > best) best = rank;
    }
    previous = fold_lanes(best, [](std::uint64_t a, std::uint64_t b) { return a > b ? a : b; });
    if (lane_id() == 0) ids[row * router.slots + slot] = static_cast<int>(~previous);
  }
}

}  // namespace

void top_experts(const Queue& queue, Router router, RowPositions rows, Alarm alarm, int* ids) {
  launch(queue, {rows.count, warp_size, router.experts * sizeof(float)}, top_experts_kernel, router,
         rows, alarm, ids);
}

void router_weights(const Queue& queue, Router router, const int* ids, float scale, Index rows,
                    float* y) {
  tabulate<1>(queue, y, rows * router.slots, [=] __device__(Index use) {
    const Index row = use / router.slots;
    const auto share = [&](int expert) {
      const float bias = router.bias[expert];
      return (sigmoid(router.logits[row * router.experts + expert]) + bias) - bias;
    };
    float total = 0.0F;
    for (Index slot = 0; slot < router.slots; ++slot)
      total += share(ids[row * router.slots + slot]);
    return share(ids[use]) / (total + 1e-20F) * scale;
  });
}

void routed_sum(const Queue& queue, const Bf16* outputs, const float* weights, Index rows,
                Index slots, Index width, Bf16* y) {
  tabulate<1>(queue, y, rows * width, [=] __device__(Index i) {
    const Index first_use = i / width * slots;
    const Bf16* column = outputs + first_use * width + i % width;
    float sum = 0.0F;
#pragma unroll 8
    for (int slot = 0; slot < static_cast<int>(slots); ++slot) {
      sum = fmaf(column[slot * width], weights[first_use + slot], sum);
    }
    return sum;
  });
}

}  // namespace step5::cuda::kernels
