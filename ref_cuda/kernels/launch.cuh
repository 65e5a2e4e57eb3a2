// Launching kernels, and the few warp-wide steps that several of them share.
#pragma once

#include <climits>

#include "ref_cuda/kernels/kernels.hpp"

namespace step5::cuda::kernels {

constexpr int warp_size = 32;
constexpr unsigned all_lanes = 0xFFFFFFFF;

__device__ inline int lane_id() { return threadIdx.x % warp_size; }
__device__ inline int warp_id() { return threadIdx.x / warp_size; }

template <class Number>
__host__ __device__ constexpr Number least(Number a, Number b) {
  return a < b ? a : b;
}

/// Folds the lanes in halves, which is the order of a norm's sums. Every lane gets the result.
template <class Value, class Combine>
__device__ Value fold_lanes(Value value, Combine combine) {
#pragma unroll
  for (int half = warp_size / 2; half > 0; half /= 2) {
    value = combine(value, __shfl_xor_sync(all_lanes, value, half));
  }
  return value;
}

static_assert(norm_lanes == warp_size);

__device__ inline float mean_of_lanes(float lane_sum, int width) {
  return fold_lanes(lane_sum, [](float a, float b) { return a + b; }) / static_cast<float>(width);
}

constexpr int line_bytes = 128;

/// Asks for a line to be brought to L2. L2 stays coherent, so that is allowed at any time.
__device__ inline void prefetch_line(const void* data) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(data));
}

/// A warp asks for the start of an array.
template <class Element>
__device__ void prefetch_lines(const Element* data, int count) {
  constexpr int line_elements = line_bytes / sizeof(Element);
  const int first = lane_id() * line_elements;
  if (first < count) prefetch_line(data + first);
}

__device__ inline float warp_maximum(float value) {
  return fold_lanes(value, [](float a, float b) { return maximum(a, b); });
}

__device__ inline void require_finite(float score, Index position, Alarm alarm) {
  if (!is_finite(score)) atomicMin(alarm.word, alarm.check << 32 | position);
}

// On Hopper a kernel may start while those before it still run, which hides the gaps between the
// short kernels of a decode step. Until await_inputs() it may read weights that never change, and
// nothing else, and it may write nothing to global memory. Every block must call it, since the
// next kernel waits for this one alone.

__device__ inline void await_inputs() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

/// The next kernel may start once every block has called this, or has ended.
__device__ inline void admit_next_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

/// The first line of a kernel that has nothing to fetch ahead.
__device__ inline void begin_kernel() {
  admit_next_kernel();
  await_inputs();
}

/// The block's dynamic shared memory.
template <class Layout>
__device__ Layout& shared_memory() {
  extern __shared__ __align__(1024) std::byte dynamic_shared[];
  return *reinterpret_cast<Layout*>(dynamic_shared);
}

struct Grid {
  Index blocks;
  int threads;
  std::size_t shared_bytes = 0;
  int cluster = 1;   ///< blocks in a cluster; more than one on Hopper only
  int copies_y = 1;  ///< of all the blocks, told apart by blockIdx.y
  int copies_z = 1;
};

/// An empty grid is no work rather than an error.
template <class... Parameters, class... Arguments>
void launch(const Queue& queue, Grid grid, void (*kernel)(Parameters...),
            const Arguments&... arguments) {
  constexpr std::size_t shared_without_asking = 48 << 10;
  if (grid.blocks == 0) return;
  if (grid.blocks > INT_MAX) check(cudaErrorInvalidConfiguration, "sizing a kernel's grid");
  if (grid.shared_bytes > shared_without_asking) {
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                               static_cast<int>(grid.shared_bytes)),
          "reserving shared memory");
  }
  cudaLaunchAttribute attributes[2] = {};
  attributes[0].id = cudaLaunchAttributeProgrammaticStreamSerialization;
  attributes[0].val.programmaticStreamSerializationAllowed = 1;
  attributes[1].id = cudaLaunchAttributeClusterDimension;
  attributes[1].val.clusterDim = {static_cast<unsigned>(grid.cluster), 1, 1};
  const cudaLaunchConfig_t config{.gridDim = dim3(grid.blocks, grid.copies_y, grid.copies_z),
                                  .blockDim = dim3(grid.threads),
                                  .dynamicSmemBytes = grid.shared_bytes,
                                  .stream = queue.stream,
                                  .attrs = attributes,
                                  .numAttrs = !queue.hopper      ? 0U
                                              : grid.cluster > 1 ? 2U
                                                                 : 1U};
  check(cudaLaunchKernelEx(&config, kernel, arguments...), "launching a kernel");
}

/// For kernels that give each item to a warp.
constexpr int item_warps = 4;
inline Grid warp_for_each(Index items) {
  return {ceil_div(items, item_warps), item_warps * warp_size};
}
__device__ inline Index warp_item() { return Index{blockIdx.x} * item_warps + warp_id(); }

constexpr int tabulate_threads = 256;

template <int PerThread, class Element, class Formula>
__global__ void tabulate_kernel(Element* y, Index count, Formula formula) {
  begin_kernel();
  const Index first = Index{blockIdx.x} * (tabulate_threads * PerThread) + threadIdx.x;
  Element values[PerThread];
  // All loads come before the first store, so that they are in flight together.
#pragma unroll
  for (int i = 0; i < PerThread; ++i) {
    values[i] = Element(formula(least(first + i * tabulate_threads, count - 1)));
  }
#pragma unroll
  for (int i = 0; i < PerThread; ++i) {
    if (first + i * tabulate_threads < count) y[first + i * tabulate_threads] = values[i];
  }
}

/// y[i] = formula(i), rounded to y's type.
template <int PerThread = 4, class Element, class Formula>
void tabulate(const Queue& queue, Element* y, Index count, Formula formula) {
  launch(queue, {ceil_div(count, tabulate_threads * PerThread), tabulate_threads},
         tabulate_kernel<PerThread, Element, Formula>, y, count, formula);
}

}  // namespace step5::cuda::kernels
