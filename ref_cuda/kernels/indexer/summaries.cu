#include <algorithm>

#include "ref_cuda/kernels/indexer/indexer.hpp"
#include "ref_cuda/kernels/launch.cuh"

namespace step5::cuda::kernels {
namespace {

/// A block for each region, and as a rule a thread for each dimension.
__global__ void summarize_kernel(const Bf16* keys, const Bf16* z, int region, int width, Bf16* y) {
  begin_kernel();
  keys += Index{blockIdx.x} * region * width;
  z += Index{blockIdx.x} * region * width;

  __shared__ float warp_tops[warp_size];
  float top = -infinity();
  for (int d = threadIdx.x; d < width; d += blockDim.x) {
#pragma unroll 8
    for (int t = 0; t < region; ++t) top = maximum(top, z[t * width + d]);
  }
  top = warp_maximum(top);
  if (lane_id() == 0) warp_tops[warp_id()] = top;
  __syncthreads();
  top = warp_maximum(lane_id() < blockDim.x / warp_size ? warp_tops[lane_id()] : top);

  for (int d = threadIdx.x; d < width; d += blockDim.x) {
    float weighted = 0.0F;
    float total = 0.0F;
#pragma unroll 8
    for (int t = 0; t < region; ++t) {
      const float e = exponential(z[t * width + d] - top);
      weighted = fmaf(e, keys[t * width + d], weighted);
      total += e;
    }
    y[Index{blockIdx.x} * width + d] = Bf16(summary_of(weighted, total));
  }
}

}  // namespace

void summarize(const Queue& queue, const Bf16* keys, const Bf16* z, Index regions, Index region,
               Index width, Bf16* y) {
  const Index warps = std::min<Index>(ceil_div(width, warp_size), 8);
  launch(queue, {regions, static_cast<int>(warps) * warp_size}, summarize_kernel, keys, z,
         static_cast<int>(region), static_cast<int>(width), y);
}

}  // namespace step5::cuda::kernels
