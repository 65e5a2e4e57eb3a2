// Dense products that are bound by the tensor cores. Blocks stay for many tiles. In each, one
// thread keeps a ring of stages on their way, and each warpgroup multiplies 64 tokens, as As, by
// all of the tile's outputs. The blocks of a cluster take different tokens and share the weights.
#include <algorithm>
#include <vector>

#include "ref_cuda/kernels/cluster.cuh"
#include "ref_cuda/kernels/products/few_rows.hpp"
#include "ref_cuda/kernels/products/many_rows.hpp"
#include "ref_cuda/kernels/products/ring.cuh"
#include "ref_cuda/kernels/products/widen.cuh"

namespace step5::cuda::kernels {

template <int Groups, int Outputs>
struct DenseShape {
  static constexpr int tokens = Groups * warpgroup_rows;
  static constexpr int outputs = Outputs;
  static constexpr int warps = Groups * warpgroup_warps;  // that multiply
  static constexpr int threads = (warps + 1) * warp_size;

  struct Stage {
    Tile<tokens, box_row_bytes> x;
    Tile<outputs, box_row_bytes> weights;
  };
  static constexpr int stages = (192 << 10) / sizeof(Stage);

#ifdef STEP5_HOPPER
  struct Shared {
    Stage stages[DenseShape::stages];
    Tile<a_rows, box_row_bytes> results[warps][2];
    Ring<DenseShape::stages> ring;
  };
#endif
};

namespace {

constexpr int box_width = box_row_bytes / sizeof(Bf16);

/// Tiles run through this many rows before the next outputs, so that those which run at the same
/// time share both weights and inputs in the cache.
constexpr int band_rows = 2048;

/// From here on, it pays to widen a whole NVFP4 matrix before the product.
constexpr int rows_worth_widening = 128;

struct Target {
  CUtensorMap weights;
  CUtensorMap y_boxes;
  Bf16* y;
  const float* g;  ///< NVFP4 only
  int outputs;
  int first_column;  ///< the columns of tiles are numbered through all targets
};

struct Work {
  CUtensorMap x;
  Target targets[most_projections];
  int target_count;
  int rows;
  int stages;   ///< in each tile
  int cluster;  ///< blocks
  int columns;
  int stripes;  ///< of a cluster's rows
  int band_stripes;
};

#ifdef STEP5_HOPPER

/// Calls body(target, first row, first output) for each of this block's tiles.
template <class Shape, class Body>
__device__ void for_each_tile(const Work& work, Body body) {
  const int band_tiles = work.band_stripes * work.columns;
  for (int tile = blockIdx.x / work.cluster; tile < work.stripes * work.columns;
       tile += gridDim.x / work.cluster) {
    const int band_start = tile / band_tiles * work.band_stripes;
    const int band_size = least(work.band_stripes, work.stripes - band_start);
    const int stripe = band_start + tile % band_tiles % band_size;
    const int column = tile % band_tiles / band_size;
    int index = work.target_count - 1;
    while (work.targets[index].first_column > column) --index;
    const Target& target = work.targets[index];
    body(target, (stripe * work.cluster + blockIdx.x % work.cluster) * Shape::tokens,
         (column - target.first_column) * Shape::outputs);
  }
}

template <class Shape>
__device__ void fetch(const Work& work, typename Shape::Shared& shared) {
  const int share = blockIdx.x % work.cluster * Shape::outputs / work.cluster;
  typename Ring<Shape::stages>::Turn turn;
  for_each_tile<Shape>(work, [&](const Target& target, int row, int output) {
    for (int k = 0; k < work.stages * box_width; k += box_width, turn.advance()) {
      auto& stage = shared.stages[turn.index];
      Barrier& filled = shared.ring.filled(turn);
      shared.ring.await_freed(turn);
      filled.arrive_expecting(sizeof stage);
      copy_box_async(&stage.x, work.x, k, row, 0, filled);
      if (work.cluster == 1) {
        copy_box_async(&stage.weights, target.weights, k, output, 0, filled);
      } else {
        broadcast_box_async(stage.weights.chunk(share, 0), target.weights, k, output + share,
                            work.cluster, filled);
      }
    }
  });
}

/// A warp's 16 rows. Whole boxes are left to the copy engine, so that the next tile can begin.
template <int Count>
__device__ void store(const Sums (&sums)[Count], const Target& target, int row, int rows,
                      int output, Tile<a_rows, box_row_bytes> (&boxes)[2], int& stored) {
  constexpr int box_sums = box_width / b_rows;
  const float g = target.g == nullptr ? 1.0F : *target.g;
#pragma unroll
  for (int first = 0; first + box_sums <= Count; first += box_sums) {
    auto& box = boxes[stored++ % 2];
    if (lane_id() == 0) await_stores<1>();
    __syncwarp();
#pragma unroll
    for (int j = 0; j < box_sums; j += 2) {
      store_squares<false>(box.chunk(lane_id() % 16, j + lane_id() / 16), sums[first + j],
                           sums[first + j + 1], g);
    }
    publish_shared();
    __syncwarp();
    if (lane_id() == 0) store_box_async(target.y_boxes, output + first * b_rows, row, &box);
  }
#pragma unroll
  for (int j = Count - Count % box_sums; j < Count; ++j) {
#pragma unroll
    for (int i = 0; i < 4; i += 2) {
      const Index token = row + Sums::a_row(i);
      const int column = output + j * b_rows + Sums::b_row(i);
      if (token >= rows || column >= target.outputs) continue;
      *reinterpret_cast<std::uint32_t*>(target.y + token * target.outputs + column) =
          round_pair(sums[j].values[i] * g, sums[j].values[i + 1] * g);
    }
  }
}

template <class Shape>
__device__ void multiply(const Work& work, typename Shape::Shared& shared) {
  const int first_token = warpgroup_id() * warpgroup_rows;
  const auto free = [&](auto turn) {
    if (lane_id() < work.cluster) arrive_in_block(shared.ring.freed(turn), lane_id());
  };
  typename Ring<Shape::stages>::Turn turn;
  int stored = 0;
  for_each_tile<Shape>(work, [&](const Target& target, int row, int output) {
    Sums sums[Shape::outputs / b_rows];
    auto before = turn;
    for (int done = 0; done < work.stages; ++done, before = turn, turn.advance()) {
      auto& stage = shared.stages[turn.index];
      const SharedRows x(stage.x.chunk(first_token, 0));
      const SharedRows weights(&stage.weights);
      shared.ring.await_filled(turn);
      begin_products();
#pragma unroll
      for (int i = 0; i < box_steps; ++i) wgmma(sums, x.step(i), weights.step(i), done + i > 0);
      commit_products();
      await_products<1>();
      if (done > 0) free(before);
    }
    await_products<0>(sums);
    free(before);
    store(sums, target, row + warp_id() * a_rows, work.rows, output, shared.results[warp_id()],
          stored);
  });
  if (lane_id() == 0) await_stores<0>();
}

#endif

template <class Shape>
__global__ void __launch_bounds__(Shape::threads, 1)
    many_rows_kernel(const __grid_constant__ Work work) {
#ifdef STEP5_HOPPER
  auto& shared = shared_memory<typename Shape::Shared>();
  if (threadIdx.x == 0) {
    shared.ring.init(1, Shape::warps * work.cluster);
    publish_barriers();
  }
  sync_cluster();
  begin_kernel();
  if (warpgroup_id() * warpgroup_warps < Shape::warps) {
    multiply<Shape>(work, shared);
  } else if (lane_id() == 0) {
    fetch<Shape>(work, shared);
  }
  __syncwarp();
  sync_cluster();  // the others may still be arriving at this block's barriers
#endif
}

struct Tiling {
  int tokens;
  int outputs;
  int threads;
  std::size_t shared_bytes;
  void (*kernel)(Work);
};

template <int Groups, int Outputs>
Tiling tiling() {
  using S = DenseShape<Groups, Outputs>;
#ifdef STEP5_HOPPER
  return {S::tokens, Outputs, S::threads, sizeof(typename S::Shared), many_rows_kernel<S>};
#else
  return {.kernel = many_rows_kernel<S>};
#endif
}

/// In clocks, roughly: a stage waits for the tensor cores, for its bytes or for its own chain.
Index cost(const Tiling& tiling, const Queue& queue, Index rows,
           std::span<const Projection> projections) {
  Index tiles = 0;
  for (const Projection& projection : projections) {
    tiles += ceil_div(projection.weights.outputs, tiling.outputs) * ceil_div(rows, tiling.tokens);
  }
  const Index products = tiling.tokens * tiling.outputs / 32;
  const Index copies = (least<Index>(rows, tiling.tokens) + tiling.outputs) * 5 / 2;
  return ceil_div(tiles, queue.multiprocessors) * (std::max(products, copies) + 64);
}

/// code · s, which BF16 holds exactly.
Scratch<uint4> widen_nvfp4(const Queue& queue, const Matrices& weights, Index row_chunks) {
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
  if (projections[0].weights.format == WeightFormat::nvfp4 && input.rows < rows_worth_widening)
    return false;
  static const Tiling tilings[] = {tiling<2, 256>(), tiling<2, 192>(), tiling<2, 128>(),
                                   tiling<2, 64>(),  tiling<1, 128>(), tiling<1, 64>(),
                                   tiling<1, 32>(),  tiling<1, 16>()};
  const Tiling& best = *std::ranges::min_element(tilings, {}, [&](const Tiling& tiling) {
    return cost(tiling, queue, input.rows, projections);
  });
  const Index row_tiles = ceil_div(input.rows, best.tokens);
  const int cluster = row_tiles % 2 == 0 && best.outputs > 128 ? 2 : 1;

  Work work{.x = box_map(input.x, input.rows, best.tokens),
            .rows = static_cast<int>(input.rows),
            .stages = static_cast<int>(ceil_div(input.width, box_width)),
            .cluster = cluster,
            .stripes = static_cast<int>(ceil_div(row_tiles, cluster)),
            .band_stripes = band_rows / (cluster * best.tokens)};
  std::vector<Scratch<uint4>> widened;
  for (const auto& [weights, y] : projections) {
    Operand values = weights.values;
    if (weights.format == WeightFormat::nvfp4) {
      widened.push_back(widen_nvfp4(queue, weights, input.x.pitch / chunk_bytes));
      values = {reinterpret_cast<const std::byte*>(widened.back().get()), input.x.pitch};
    }
    const Operand results{reinterpret_cast<const std::byte*>(y),
                          weights.outputs * Index{sizeof(Bf16)}};
    work.targets[work.target_count++] = {box_map(values, weights.outputs, best.outputs / cluster),
                                         box_map(results, input.rows, a_rows),
                                         y,
                                         weights.scales,
                                         static_cast<int>(weights.outputs),
                                         work.columns};
    work.columns += ceil_div(weights.outputs, best.outputs);
  }
  const Index clusters = least(Index{work.stripes} * work.columns, queue.multiprocessors / cluster);
  launch(queue, {clusters * cluster, best.threads, best.shared_bytes, cluster}, best.kernel, work);
  return true;
}

}  // namespace step5::cuda::kernels
