// Norms and RoPE. The reference's sums have a warp's shape, so one warp does each.
#include "ref_cuda/kernels/launch.cuh"

namespace step5::cuda::kernels {
namespace {

static_assert(norm_lanes == warp_size);

constexpr int row_threads = 512;
constexpr int thread_elements = 8;
constexpr int stretch = row_threads * thread_elements;

__device__ float mean_of_lanes(float lane_sum, int width) {
  return fold_lanes(lane_sum, [](float a, float b) { return a + b; }) / static_cast<float>(width);
}

/// A block for each row. All warps fetch a stretch of it, and the first one adds it up.
__global__ void __launch_bounds__(row_threads)
    rms_norm_kernel(Norm norm, Floats x, bool round_input, Bf16* __restrict__ y) {
  begin_kernel();
  __shared__ float staged[stretch];
  __shared__ float factor;
  const int width = static_cast<int>(norm.width);
  const Index row_start = blockIdx.x * norm.width;
  const auto input = [&](int i) { return round_input ? bf(x[row_start + i]) : x[row_start + i]; };

  float squares = 0.0F;
  for (int first = 0; first < width; first += stretch) {
    const int count = least(stretch, width - first);
#pragma unroll
    for (int turn = 0; turn < thread_elements; ++turn) {
      const int i = turn * row_threads + threadIdx.x;
      staged[i] = input(first + least(i, count - 1));
    }
    __syncthreads();
    if (warp_id() == 0) {
#pragma unroll 16
      for (int i = lane_id(); i < count; i += warp_size) {
        squares = fmaf(staged[i], staged[i], squares);
      }
      const float r = inverse_root(mean_of_lanes(squares, width) + norm.eps);
      if (lane_id() == 0) factor = r;  // the last stretch's stays
    }
    __syncthreads();
  }
#pragma unroll thread_elements
  for (int i = threadIdx.x; i < width; i += row_threads) {
    y[row_start + i] = Bf16((input(i) * factor) * (__ldg(norm.weight + i) + 1.0F));
  }
}

/// A warp for each head.
template <bool IsLayerNorm>
__global__ void norm_rope_kernel(Norm norm, const Rotation* __restrict__ rotations, int pairs,
                                 const Bf16* __restrict__ x, Index rows, Index heads,
                                 Bf16* __restrict__ y) {
  begin_kernel();
  const Index head = warp_item();
  if (head >= rows * heads) return;
  const int width = static_cast<int>(norm.width);
  x += head * width;
  y += head * width;
  rotations += head / heads * pairs;

  float sum = 0.0F;
  float squares = 0.0F;
#pragma unroll 2
  for (int i = lane_id(); i < width; i += warp_size) {
    sum += x[i];
    squares = fmaf(x[i], x[i], squares);
  }
  const float mean_square = mean_of_lanes(squares, width);
  const float m = IsLayerNorm ? mean_of_lanes(sum, width) : 0.0F;
  const float r = inverse_root((IsLayerNorm ? mean_square - m * m : mean_square) + norm.eps);
  const auto normed = [&](int i) {
    return bf(IsLayerNorm ? (x[i] - m) * r * norm.weight[i] + norm.bias[i]
                          : (x[i] * r) * (norm.weight[i] + 1.0F));
  };

  for (int j = lane_id(); j < pairs; j += warp_size) {
    float a = normed(j);
    float b = normed(j + pairs);
    rotate(a, b, rotations[j]);
    y[j] = Bf16(a);
    y[j + pairs] = Bf16(b);
  }
  for (int i = 2 * pairs + lane_id(); i < width; i += warp_size) y[i] = Bf16(normed(i));
}

}  // namespace

void rms_norm(const Queue& queue, Norm norm, Floats x, bool round_input, Index rows, Bf16* y) {
  launch(queue, {rows, row_threads}, rms_norm_kernel, norm, x, round_input, y);
}

void norm_rope(const Queue& queue, Norm norm, const Rotation* rotations, Index pairs, const Bf16* x,
               Index rows, Index heads, Bf16* y) {
  launch(queue, warp_for_each(rows * heads),
         norm.bias != nullptr ? norm_rope_kernel<true> : norm_rope_kernel<false>, norm, rotations,
         static_cast<int>(pairs), x, rows, heads, y);
}

}  // namespace step5::cuda::kernels
