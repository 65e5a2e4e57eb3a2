// Chooses the tiles of a dense product, and describes its matrices to the kernel.
#include <algorithm>
#include <vector>

#include "ref_cuda/kernels/products/dense_kernel.cuh"
#include "ref_cuda/kernels/products/few_rows.hpp"
#include "ref_cuda/kernels/products/many_rows.hpp"
#include "ref_cuda/kernels/products/widen.cuh"

namespace step5::cuda::kernels {
namespace {

/// With more, it pays to widen a whole NVFP4 matrix before the product.
constexpr int rows_worth_widening = 64;

struct Tiling {
  int tokens;
  int outputs;
  int boxes;
  int threads;
  void (*kernel)(DenseWork);
};

/// With fewer tokens than its shape has, a narrow product spreads over more multiprocessors.
template <class Shape>
Tiling tiling(int tokens = Shape::tokens) {
  return {tokens, Shape::outputs, Shape::boxes, Shape::threads, dense_kernel<Shape>};
}

/// Clocks for each box's depth, roughly: a tile waits for the tensor cores or for its bytes.
Index cost(const Tiling& tiling, const Queue& queue, Index rows,
           std::span<const Matrices> matrices) {
  Index tiles = 0;
  for (const Matrices& matrix : matrices) {
    tiles += ceil_div(matrix.outputs, tiling.outputs) * ceil_div(rows, tiling.tokens);
  }
  const int products = std::max(tiling.tokens, warpgroup_rows) * tiling.outputs / 32;
  const int copies = 2 * (least<Index>(rows, tiling.tokens) + tiling.outputs);
  constexpr int overhead = 32;
  return ceil_div(tiles, queue.multiprocessors) * (std::max(products, copies) + overhead);
}

/// The matrices are BF16.
void multiply(const Queue& queue, const ProductInput& input, std::span<const Tiling> tilings,
              std::span<const Matrices> matrices, std::span<void* const> results) {
  const Tiling& best = *std::ranges::min_element(
      tilings, {}, [&](const Tiling& tiling) { return cost(tiling, queue, input.rows, matrices); });
  // The copy engine is slow to fill rows that a matrix does not have.
  const int box_tokens = least<Index>(best.tokens, input.rows);
  DenseWork work{.x = box_map(input.x, input.rows, box_tokens),
                 .rows = static_cast<int>(input.rows),
                 .tile_tokens = best.tokens,
                 .stages = static_cast<int>(ceil_div(input.width, best.boxes * box_inputs)),
                 .stripes = static_cast<int>(ceil_div(input.rows, best.tokens))};
  for (const Matrices& matrix : matrices) {
    void* y = results[work.target_count];
    const int box_outputs = least<Index>(best.outputs, matrix.outputs);
    work.targets[work.target_count++] = {box_map(matrix.values, matrix.outputs, box_outputs),
                                         y,
                                         matrix.scales,
                                         matrix.bias,
                                         static_cast<int>(matrix.outputs),
                                         (box_tokens + box_outputs) * box_row_bytes,
                                         work.columns};
    work.columns += ceil_div(matrix.outputs, best.outputs);
  }
  const Index blocks = least(Index{work.stripes} * work.columns, queue.multiprocessors);
  launch(queue, {blocks, best.threads, static_cast<std::size_t>(queue.shared_bytes)}, best.kernel,
         work);
}

/// The general kernel reads them as they are stored, which is slower for many rows.
bool should_widen(const Queue& queue, const ProductInput& input,
                  std::span<const Projection> projections) {
  Index bytes = 0;
  for (const auto& [weights, y] : projections) bytes += weights.outputs * input.x.pitch;
  return input.rows > rows_worth_widening && bytes <= queue.room();
}

/// code · s, which BF16 holds exactly.
Scratch<uint4> widen_nvfp4(const Queue& queue, const Matrices& weights, int row_chunks) {
  const Scratch<uint4> wide = queue.scratch<uint4>(weights.outputs * row_chunks);
  tabulate(queue, wide.get(), weights.outputs * row_chunks, [=] __device__(Index i) {
    const Index row = i / row_chunks;
    const Index chunk = i % row_chunks;
    const auto codes = reinterpret_cast<const std::uint32_t*>(weights.values.row(row))[chunk];
    const auto scale =
        widen_scale(static_cast<std::uint32_t>(weights.block_scales.row(row)[chunk / 2]), 0);
    return uint4{widen_byte(codes, 0, scale), widen_byte(codes, 1, scale),
                 widen_byte(codes, 2, scale), widen_byte(codes, 3, scale)};
  });
  return wide;
}

}  // namespace

bool try_many_row_linear(const Queue& queue, const ProductInput& input,
                         std::span<const Projection> projections) {
  if (!can_store_chunks(queue, input, projections) || input.rows <= few_rows) return false;
  const bool is_nvfp4 = projections[0].weights.format == WeightFormat::nvfp4;
  if (is_nvfp4 && !should_widen(queue, input, projections)) return false;

  std::vector<Scratch<uint4>> widened;
  std::vector<Matrices> matrices;
  std::vector<void*> results;
  for (const auto& [weights, y] : projections) {
    matrices.push_back(weights);
    results.push_back(y);
    if (!is_nvfp4) continue;
    widened.push_back(widen_nvfp4(queue, weights, input.x.pitch / chunk_bytes));
    matrices.back().values = {reinterpret_cast<std::byte*>(widened.back().get()), input.x.pitch};
  }
  static const Tiling tilings[] = {
      tiling<DenseShape<2, 256, 1>>(), tiling<DenseShape<2, 192, 1>>(),
      tiling<DenseShape<2, 128, 1>>(), tiling<DenseShape<1, 128, 1>>(),
      tiling<DenseShape<1, 64, 2>>(),  tiling<DenseShape<1, 64, 2>>(32)};
  multiply(queue, input, tilings, matrices, results);
  return true;
}

bool try_many_row_router_logits(const Queue& queue, const ProductInput& input,
                                const Matrices& router, float* y) {
  const Projection projection{router, reinterpret_cast<Bf16*>(y)};
  if (!can_store_chunks(queue, input, {&projection, 1}) || input.rows <= few_rows) return false;
  static const Tiling tilings[] = {tiling<DenseShape<2, 96, 2, float>>(),
                                   tiling<DenseShape<1, 32, 2, float>>()};
  void* const result = y;
  multiply(queue, input, tilings, {&router, 1}, {&result, 1});
  return true;
}

}  // namespace step5::cuda::kernels
