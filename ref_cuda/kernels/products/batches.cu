#include "ref_cuda/kernels/products/batches.hpp"
#include "ref_cuda/kernels/products/widen.cuh"

namespace step5::cuda::kernels {
namespace {

constexpr int sort_threads = 1024;

/// Lists the batches, and returns each expert's first place, in shared memory. Atomics decide the
/// order, which no result depends on: a row's sums are the same wherever it stands in a tile.
__device__ int* list_batches(Uses all, int uses, int batch_size, int batches, Batch* list) {
  __shared__ int placed_uses;
  __shared__ int placed_batches;
  int* cursors = &shared_memory<int>();  // at first each expert's count
  if (threadIdx.x == 0) placed_uses = placed_batches = 0;
  for (int expert = threadIdx.x; expert < all.experts; expert += sort_threads) cursors[expert] = 0;
  __syncthreads();

  constexpr int in_flight = 16;
  for (int first = threadIdx.x; first < uses; first += in_flight * sort_threads) {
    int ids[in_flight];
#pragma unroll
    for (int i = 0; i < in_flight; ++i) ids[i] = all.ids[least(first + i * sort_threads, uses - 1)];
#pragma unroll
    for (int i = 0; i < in_flight; ++i) {
      if (first + i * sort_threads < uses) atomicAdd(&cursors[ids[i]], 1);
    }
  }
  __syncthreads();

  for (int expert = threadIdx.x; expert < all.experts; expert += sort_threads) {
    int left = cursors[expert];
    if (left == 0) continue;
    int place = cursors[expert] = atomicAdd(&placed_uses, left);
    const int parts = (left - 1) / batch_size + 1;
    Batch* own = list + atomicAdd(&placed_batches, parts);
    for (int part = 0; part < parts; ++part) {
      const int even_share = ((left - 1) / ((parts - part) * batch_granule) + 1) * batch_granule;
      const int count = least(even_share, left);
      own[part] = {expert, place, count, part, parts};
      place += count;
      left -= count;
    }
  }
  __syncthreads();

  for (int i = placed_batches + threadIdx.x; i < batches; i += sort_threads) list[i] = {};
  return cursors;
}

/// A counting sort in one block.
__global__ void __launch_bounds__(sort_threads)
    sort_kernel(Uses all, int uses, int batch_size, int batches, Batch* list, int* sorted_uses) {
  begin_kernel();
  int* cursors = list_batches(all, uses, batch_size, batches, list);
  for (int use = threadIdx.x; use < uses; use += sort_threads) {
    sorted_uses[atomicAdd(&cursors[all.ids[use]], 1)] = use;
  }
}

__global__ void __launch_bounds__(sort_threads)
    plan_kernel(Uses all, int uses, int batch_size, int batches, Batch* list, int* first_places) {
  begin_kernel();
  const int* cursors = list_batches(all, uses, batch_size, batches, list);
  for (int expert = threadIdx.x; expert < all.experts; expert += sort_threads) {
    first_places[expert] = cursors[expert];
  }
}

Batches room_for_batches(const Queue& queue, const Uses& uses, Index count, int batch_size) {
  const Index most = least(count, count / batch_size + uses.experts);
  return {most, queue.scratch<int>(count), queue.scratch<Batch>(most)};
}

/// A warp for each block of 128.
__global__ void quantize_kernel(ProductInput input, Bf16* y, float* scales) {
  begin_kernel();
  const Index width = input.width;
  constexpr int per_lane = fp8_block / warp_size;
  const Index blocks = ceil_div(width, fp8_block);
  const Index item = warp_item();
  if (item >= input.rows * blocks) return;
  const Index first = item % blocks * fp8_block;
  const Bf16* x = reinterpret_cast<const Bf16*>(input.x.row(item / blocks)) + first;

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

Batches sort_by_expert(const Queue& queue, const Uses& uses, Index count, int batch_size) {
  const Batches batches = room_for_batches(queue, uses, count, batch_size);
  launch(queue, {1, sort_threads, uses.experts * sizeof(int)}, sort_kernel, uses,
         static_cast<int>(count), batch_size, static_cast<int>(batches.count), batches.list.get(),
         batches.sorted_uses.get());
  return batches;
}

Batches plan_batches(const Queue& queue, const Uses& uses, Index count, int batch_size,
                     int* first_places) {
  const Batches batches = room_for_batches(queue, uses, count, batch_size);
  launch(queue, {1, sort_threads, uses.experts * sizeof(int)}, plan_kernel, uses,
         static_cast<int>(count), batch_size, static_cast<int>(batches.count), batches.list.get(),
         first_places);
  return batches;
}

QuantizedInput quantize(const Queue& queue, const ProductInput& input) {
  const Index row_blocks = ceil_div(input.width, fp8_block);
  const Index blocks = input.rows * row_blocks;
  const Scratch<Bf16> values = queue.scratch<Bf16>(blocks * fp8_block);
  const Scratch<float> scales = queue.scratch<float>(blocks);
  launch(queue, warp_for_each(blocks), quantize_kernel, input, values.get(), scales.get());
  const Index pitch = row_blocks * fp8_block * Index{sizeof(Bf16)};
  return {{reinterpret_cast<const std::byte*>(values.get()), pitch}, values, scales};
}

}  // namespace step5::cuda::kernels
