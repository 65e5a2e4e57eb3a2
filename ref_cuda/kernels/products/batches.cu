#include "ref_cuda/kernels/products/batches.hpp"
#include "ref_cuda/kernels/products/widen.cuh"

namespace step5::cuda::kernels {
namespace {

constexpr int sort_threads = 1024;

/// A counting sort in one block. Atomics decide the order, which no result depends on: a row's
/// sums are the same wherever it stands in a tile.
__global__ void __launch_bounds__(sort_threads)
    sort_kernel(Uses all, int uses, int batch_size, int batches, int* sorted_uses, Batch* list) {
  begin_kernel();
  __shared__ int placed_uses;
  __shared__ int placed_batches;
  int* cursors = &shared_memory<int>();  // first each expert's count, then its next free place
  if (threadIdx.x == 0) placed_uses = placed_batches = 0;
  for (int expert = threadIdx.x; expert < all.experts; expert += sort_threads) cursors[expert] = 0;
  __syncthreads();

  for (int use = threadIdx.x; use < uses; use += sort_threads) {
    atomicAdd(&cursors[all.ids[use]], 1);
  }
  __syncthreads();

  for (int expert = threadIdx.x; expert < all.experts; expert += sort_threads) {
    const int count = cursors[expert];
    if (count == 0) continue;
    const int first = atomicAdd(&placed_uses, count);
    Batch* batch = list + atomicAdd(&placed_batches, (count - 1) / batch_size + 1);
    for (int done = 0; done < count; done += batch_size) {
      *batch++ = {expert, first + done, least(batch_size, count - done)};
    }
    cursors[expert] = first;
  }
  __syncthreads();

  for (int use = threadIdx.x; use < uses; use += sort_threads) {
    sorted_uses[atomicAdd(&cursors[all.ids[use]], 1)] = use;
  }
  for (int i = placed_batches + threadIdx.x; i < batches; i += sort_threads) list[i] = {};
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
  const Index most = least(count, count / batch_size + uses.experts);
  Batches batches{most, queue.scratch<int>(count), queue.scratch<Batch>(most)};
  launch(queue, {1, sort_threads, uses.experts * sizeof(int)}, sort_kernel, uses,
         static_cast<int>(count), batch_size, static_cast<int>(most), batches.sorted_uses.get(),
         batches.list.get());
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
