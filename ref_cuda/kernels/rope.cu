// The heads' norms and RoPE. The reference's sums have a warp's shape, so one warp does each head.
#include "ref_cpu/formats/series.hpp"
#include "ref_cuda/kernels/launch.cuh"

namespace step5::cuda::kernels {
namespace {

struct HeadNorms {
  HeadNorm list[most_head_norms];
  int count;
  int row_heads;  ///< of all together
};

/// A warp for each head.
__global__ void norm_rope_kernel(const __grid_constant__ HeadNorms norms, int rows) {
  admit_next_kernel();
  const auto item = static_cast<unsigned>(warp_item());
  const int row = item / norms.row_heads;
  int head = item % norms.row_heads;
  int which = 0;
  while (head >= norms.list[which].heads) head -= norms.list[which++].heads;
  const HeadNorm& norm = norms.list[which];
  const int width = norm.width;
  const Rotation* rotations = norm.rotations + Index{row} * norm.pairs;
  if (row == 0) {  // a decode step would otherwise wait for each in turn
    prefetch_lines(norm.weight, width);
    prefetch_lines(rotations, norm.pairs);
    if (norm.bias != nullptr) prefetch_lines(norm.bias, width);
  }
  await_inputs();
  if (row >= rows) return;
  const Bf16* x = norm.x + (Index{row} * norm.heads + head) * width;
  Bf16* y = norm.y + (Index{row} * norm.heads + head) * width;

  float sum = 0.0F;
  float squares = 0.0F;
#pragma unroll 2
  for (int first = lane_id(); first < width; first += 4 * warp_size) {
    float values[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) values[i] = x[least(first + i * warp_size, width - 1)];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (first + i * warp_size >= width) break;
      sum += values[i];
      squares = fmaf(values[i], values[i], squares);
    }
  }
  const bool is_layer_norm = norm.bias != nullptr;
  const float mean_square = mean_of_lanes(squares, width);
  const float m = is_layer_norm ? mean_of_lanes(sum, width) : 0.0F;
  const float r = inverse_root((is_layer_norm ? mean_square - m * m : mean_square) + norm.eps);
  const auto normed = [&](int i) {
    return bf(is_layer_norm ? (x[i] - m) * r * norm.weight[i] + norm.bias[i]
                            : (x[i] * r) * (norm.weight[i] + 1.0F));
  };

  for (int j = lane_id(); j < norm.pairs; j += warp_size) {
    float a = normed(j);
    float b = normed(j + norm.pairs);
    rotate(a, b, rotations[j]);
    y[j] = Bf16(a);
    y[j + norm.pairs] = Bf16(b);
  }
  for (int i = 2 * norm.pairs + lane_id(); i < width; i += warp_size) y[i] = Bf16(normed(i));
}

}  // namespace

void rotations(const Queue& queue, const float* frequencies, Index pairs, RowPositions rows,
               Rotation* y) {
  tabulate<1>(queue, y, rows.count * pairs, [=] __device__(Index i) {
    const float angle = static_cast<float>(rows[i / pairs]) * frequencies[i % pairs];
    const SineCosine turned = taylor::sine_cosine(angle);
    return Rotation{bf(static_cast<float>(turned.cosine)), bf(static_cast<float>(turned.sine))};
  });
}

void norm_rope(const Queue& queue, std::span<const HeadNorm> norms, Index rows) {
  HeadNorms all{};
  for (const HeadNorm& norm : norms) {
    all.list[all.count++] = norm;
    all.row_heads += norm.heads;
  }
  if (rows * all.row_heads > INT_MAX) check(cudaErrorInvalidConfiguration, "counting heads");
  launch(queue, warp_for_each(rows * all.row_heads), norm_rope_kernel, all, static_cast<int>(rows));
}

}  // namespace step5::cuda::kernels
