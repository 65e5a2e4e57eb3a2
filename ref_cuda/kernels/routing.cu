// What surrounds the experts' products: choosing experts, sorting their uses, quantising their
// inputs and adding up their outputs.
#include "ref_cuda/kernels/widen.cuh"

namespace step5::cuda::kernels {
namespace {

constexpr int sort_threads = 1024;

/// Higher for a better score, then for a lower id. No two are equal, whatever the scores are.
__device__ std::uint64_t rank_of(float score, int expert) {
  return std::uint64_t{radix_key(score)} << 32 | ~static_cast<std::uint32_t>(expert);
}

/// A warp for each row. Each slot takes the best rank below the previous slot's.
__global__ void top_experts_kernel(Router router, RowPositions rows, Alarm alarm, int* ids) {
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

/// A counting sort in one block. Atomics decide the order, which no result depends on: a row's
/// sums are the same wherever it stands in a tile.
__global__ void __launch_bounds__(sort_threads)
    sort_kernel(Experts experts, int uses, int batch_size, int batches) {
  __shared__ int placed_uses;
  __shared__ int placed_batches;
  int* cursors = &shared_memory<int>();  // first each expert's count, then its next free place
  if (threadIdx.x == 0) placed_uses = placed_batches = 0;
  for (int expert = threadIdx.x; expert < experts.count; expert += sort_threads)
    cursors[expert] = 0;
  __syncthreads();

  for (int use = threadIdx.x; use < uses; use += sort_threads) {
    atomicAdd(&cursors[experts.ids[use]], 1);
  }
  __syncthreads();

  for (int expert = threadIdx.x; expert < experts.count; expert += sort_threads) {
    const int count = cursors[expert];
    if (count == 0) continue;
    const int first = atomicAdd(&placed_uses, count);
    Batch* batch = experts.batches + atomicAdd(&placed_batches, (count - 1) / batch_size + 1);
    for (int done = 0; done < count; done += batch_size) {
      *batch++ = {expert, first + done, least(batch_size, count - done)};
    }
    cursors[expert] = first;
  }
  __syncthreads();

  for (int use = threadIdx.x; use < uses; use += sort_threads) {
    experts.sorted_uses[atomicAdd(&cursors[experts.ids[use]], 1)] = use;
  }
  for (int i = placed_batches + threadIdx.x; i < batches; i += sort_threads)
    experts.batches[i] = {};
}

/// A warp for each block of 128.
__global__ void quantize_kernel(const Bf16* x, Index rows, Index width, Bf16* y, float* scales) {
  constexpr int per_lane = fp8_block / warp_size;
  const Index blocks = ceil_div(width, fp8_block);
  const Index item = warp_item();
  if (item >= rows * blocks) return;
  const Index first = item % blocks * fp8_block;
  x += item / blocks * width + first;

  float values[per_lane];
  float largest = 0.0F;
#pragma unroll
  for (int i = 0; i < per_lane; ++i) {
    const int k = i * warp_size + lane_id();
    values[i] = first + k < width ? x[k] : 0.0F;
    largest = maximum(largest, fabsf(values[i]));
  }
  const float scale = activation_scale(warp_maximum(largest));
  if (lane_id() == 0) scales[item] = scale;
#pragma unroll
  for (int i = 0; i < per_lane; ++i) {
    const int k = i * warp_size + lane_id();
    y[item * fp8_block + widened_place(k)] =
        Bf16(first + k < width ? quantize_activation(values[i], scale) : 0.0F);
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

void sort_by_expert(const Queue& queue, const Experts& experts, Index uses, int batch_size,
                    Index batches) {
  launch(queue, {1, sort_threads, experts.count * sizeof(int)}, sort_kernel, experts,
         static_cast<int>(uses), batch_size, static_cast<int>(batches));
}

void quantize(const Queue& queue, const Bf16* x, Index rows, Index width, Bf16* y, float* scales) {
  launch(queue, warp_for_each(rows * ceil_div(width, fp8_block)), quantize_kernel, x, rows, width,
         y, scales);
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
