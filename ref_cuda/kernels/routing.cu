// Choosing experts, and weighing them.
#include "ref_cuda/kernels/launch.cuh"

namespace step5::cuda::kernels {
namespace {

constexpr int routing_threads = 128;
/// Below the key of every score, NaN included.
constexpr std::uint32_t taken = 0;

__device__ float score_of(const Router& router, Index row, int expert) {
  return sigmoid(router.logits[row * router.experts + expert]) + router.bias[expert];
}

/// By one warp. `score(expert)` is called for the chosen ones.
template <class Score>
__device__ void weigh(const Router& router, const int* ids, Score score, float* weights) {
  const auto share = [&](int slot) { return score(ids[slot]) - router.bias[ids[slot]]; };
  const int slots = static_cast<int>(router.slots);
  float total = 0.0F;
  for (int first = 0; first < slots; first += warp_size) {
    const float own = share(least(first + lane_id(), slots - 1));
    for (int lane = 0; lane < least(warp_size, slots - first); ++lane) {
      total += __shfl_sync(all_lanes, own, lane);
    }
  }
  for (int slot = lane_id(); slot < slots; slot += warp_size) {
    weights[slot] = share(slot) / (total + 1e-20F) * router.scale;
  }
}

/// A block for each row. All warps work out the scores, and the first one takes the best in turn.
__global__ void __launch_bounds__(routing_threads)
    route_kernel(Router router, RowPositions rows, Alarm alarm, int* ids, float* weights) {
  const int experts = static_cast<int>(router.experts);
  float* scores = &shared_memory<float>();
  auto* keys = reinterpret_cast<std::uint32_t*>(scores + experts);
  int* chosen = reinterpret_cast<int*>(keys + experts);
  const Index row = blockIdx.x;
  admit_next_kernel();
  if (row == 0) prefetch_lines(router.bias, experts);
  await_inputs();
#pragma unroll 3
  for (int expert = threadIdx.x; expert < experts; expert += routing_threads) {
    scores[expert] = score_of(router, row, expert);
  }
  for (int expert = threadIdx.x; expert < experts; expert += routing_threads) {
    keys[expert] = radix_key(scores[expert]);
    require_finite(scores[expert], rows[row], alarm);
  }
  __syncthreads();
  if (warp_id() > 0) return;

  for (int slot = 0; slot < router.slots; ++slot) {
    std::uint32_t best = taken;
    int id = experts;
#pragma unroll 4
    for (int expert = lane_id(); expert < experts; expert += warp_size) {
      if (keys[expert] > best) id = expert;
      best = max(best, keys[expert]);
    }
    const bool is_best = best == __reduce_max_sync(all_lanes, best);
    if (id == __reduce_min_sync(all_lanes, is_best ? id : experts) && id < experts) {
      keys[id] = taken;  // only this lane reads it
      ids[row * router.slots + slot] = chosen[slot] = id;
    }
  }
  __syncwarp();
  weigh(
      router, chosen, [&](int expert) { return scores[expert]; }, weights + row * router.slots);
}

/// A warp for each row.
__global__ void weigh_kernel(Router router, const int* ids, Index rows, float* weights) {
  begin_kernel();
  const Index row = warp_item();
  if (row >= rows) return;
  weigh(
      router, ids + row * router.slots, [&](int expert) { return score_of(router, row, expert); },
      weights + row * router.slots);
}

}  // namespace

void top_experts(const Queue& queue, Router router, RowPositions rows, Alarm alarm, int* ids,
                 float* weights) {
  launch(queue, {rows.count, routing_threads, (2 * router.experts + router.slots) * sizeof(float)},
         route_kernel, router, rows, alarm, ids, weights);
}

void router_weights(const Queue& queue, Router router, const int* ids, Index rows, float* y) {
  launch(queue, warp_for_each(rows), weigh_kernel, router, ids, rows, y);
}

}  // namespace step5::cuda::kernels
