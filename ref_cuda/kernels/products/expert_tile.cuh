// A warpgroup's share of an expert's tile: 128 outputs by one batch. Weights are the As, so that
// they can be widened in registers, and tokens the Bs, so that a small batch wastes little.
#pragma once

#include "ref_cuda/kernels/products/batches.hpp"
#include "ref_cuda/kernels/products/stores.cuh"
#include "ref_cuda/kernels/products/widen.cuh"

namespace step5::cuda::kernels {

constexpr int group_halves = 2;
constexpr int group_outputs = group_halves * warpgroup_rows;
constexpr int tile_groups = 2;
constexpr int tile_outputs = tile_groups * group_outputs;
static_assert(group_outputs == fp8_block);

template <int Tokens>
using TokenBox = Tile<Tokens, box_row_bytes>;

// A stage for each format. Its multiply() takes the warpgroup's chains through the stage's inputs.
// Batches are rounded up to a multiple of its `granule`: each size costs a copy of the code.
// Results leave `result_tokens` at a time, through the shared memory that the stages leave over.

struct alignas(1024) Bf16Stage {
  static constexpr WeightFormat format = WeightFormat::bf16;
  static constexpr int most_tokens = 128;
  static constexpr int result_tokens = 48;
  static constexpr int granule = 32;
  static constexpr int weight_bytes = box_row_bytes;

  Tile<tile_outputs, weight_bytes> weights;
  TokenBox<most_tokens> x[1];
};

struct alignas(1024) Fp8Stage {
  static constexpr WeightFormat format = WeightFormat::e4m3;
  static constexpr int most_tokens = 128;
  static constexpr int result_tokens = 48;
  static constexpr int granule = batch_granule;
  static constexpr int weight_bytes = box_row_bytes;

  Tile<tile_outputs, weight_bytes> weights;
  TokenBox<most_tokens> x[2];
  float token_scales[most_tokens];
  float weight_scales[tile_groups];

  /// Puts the scales of a lane's four tokens in each 16 side by side.
  __device__ static int scale_place(int token) {
    return token / 16 * 16 + token % 8 / 2 * 4 + token / 8 % 2 * 2 + token % 2;
  }
};

struct alignas(1024) Nvfp4Stage {
  static constexpr WeightFormat format = WeightFormat::nvfp4;
  static constexpr int most_tokens = 160;  // each batch widens its expert anew
  static constexpr int result_tokens = 32;
  static constexpr int granule = batch_granule;
  static constexpr int weight_bytes = box_row_bytes / 2;

  /// This lane's four codes of a step, where the copy engine has put them. The row must be the
  /// lane's own in some A.
  __device__ std::uint32_t codes(int row, int step) const {
    const uint4& chunk = weights[row][step / 2 ^ lane_id() / 8];
    return reinterpret_cast<const std::uint16_t*>(&chunk)[step % 2 * 4 + lane_id() % 4];
  }

  uint4 weights[tile_outputs][weight_bytes / chunk_bytes];
  TokenBox<most_tokens> x[2];
  std::uint16_t scale_pairs[tile_outputs][2]
                           [4];  // a box is at least a chunk wide: two stages' worth
};

#ifdef STEP5_HOPPER

constexpr int block_steps = fp8_block / dot16_width;

template <class Box>
__device__ SharedRows tokens_at(const Box (&x)[2], int step) {
  return SharedRows(x).after(step / box_steps * sizeof(Box)).step(step % box_steps);
}

/// Leaves its products running.
template <int Count>
__device__ void multiply(Sums (&totals)[group_halves][Count], Bf16Stage& stage, int group,
                         int done) {
  const SharedRows weights(stage.weights.chunk(group * group_outputs, 0));
  const SharedRows x(stage.x);
  begin_products();
#pragma unroll
  for (int i = 0; i < box_steps; ++i) {
#pragma unroll
    for (int half = 0; half < group_halves; ++half) {
      wgmma(totals[half], weights.after(half * warpgroup_rows * box_row_bytes).step(i), x.step(i),
            done + i > 0);
    }
  }
  commit_products();
}

__device__ inline int first_warp_output(int group, int half) {
  return group * group_outputs + half * warpgroup_rows + warp_id() % warpgroup_warps * a_rows;
}

/// While one warpgroup scales its sums, the other has the tensor cores.
template <int Count>
__device__ void multiply(Sums (&totals)[group_halves][Count], Fp8Stage& stage, int group,
                         int /*done*/) {
#pragma unroll
  for (int half = 0; half < group_halves; ++half) {
    Sums chains[Count];
    Fragment codes[block_steps / 2];
#pragma unroll
    for (int i = 0; i < block_steps / 2; ++i) {
      codes[i] = stage.weights.load_a(first_warp_output(group, half), i);
    }
#pragma unroll
    for (int i = 0; i < block_steps / 2; ++i) {  // all but the first are widened in wgmma's shadow
      const auto& words = codes[i].words;
      Fp16Fragment weights[] = {widen_to_fp16(words[0], words[1]),
                                widen_to_fp16(words[2], words[3])};
      begin_products(weights);
      wgmma(chains, weights[0], tokens_at(stage.x, 2 * i), i > 0);
      wgmma(chains, weights[1], tokens_at(stage.x, 2 * i + 1));
    }
    commit_products();
    await_products<0>(chains);

    const float weight_scale = stage.weight_scales[group];
#pragma unroll
    for (int j = 0; j < Count; j += 2) {
      const auto four = reinterpret_cast<const float4*>(stage.token_scales)[2 * j + lane_id() % 4];
      const float scales[2][2] = {{four.x, four.y}, {four.z, four.w}};
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        float& total = totals[half][j + i / 4].values[i % 4];
        total = fmaf(chains[j + i / 4].values[i % 4], scales[i / 4][i % 2] * weight_scale, total);
      }
    }
  }
}

/// Widens the weights of two steps while the tensor cores have those of the two before, and reads
/// the codes of the next two.
template <int Count>
__device__ void multiply(Sums (&totals)[group_halves][Count], Nvfp4Stage& stage, int group,
                         int done) {
  constexpr int rows = 2 * group_halves;  // of this lane
  constexpr int columns = block_steps / 2;
  const auto row = [&](int i) { return first_warp_output(group, i / 2) + Sums::a_row(i % 2 * 2); };
  // Each of a row's four lanes widens the scales of one chunk, and they pass them round.
  std::uint32_t own_scales[rows] = {};
  std::uint32_t scales[rows];
  std::uint32_t codes[rows][2];
  const auto read = [&](int i, int column) {
    for (const int step : {0, 1}) codes[i][step] = stage.codes(row(i), 2 * column + step);
    scales[i] = __shfl_sync(all_lanes, own_scales[i], column, 4);
  };
#pragma unroll
  for (int i = 0; i < rows; ++i)
    own_scales[i] = scale_factors(stage.scale_pairs[row(i)][done % 2][lane_id() % 4], 0);
#pragma unroll
  for (int i = 0; i < rows; ++i) read(i, 0);

  Fragment widened[2][group_halves][2];
#pragma unroll
  for (int column = 0; column < columns; ++column) {
    auto& as = widened[column % 2];
    if (column >= 2) await_products<1>(as);
#pragma unroll
    for (int i = 0; i < rows; ++i) {
      for (const int step : {0, 1}) {
        scale_codes(bias_codes(codes[i][step]), block_scale(scales[i], step), as[i / 2][step],
                    i % 2);
      }
      if (column + 1 < columns) read(i, column + 1);
    }
    begin_products(as);
#pragma unroll
    for (int i = 0; i < 2 * group_halves; ++i) {
      const int step = 2 * column + i / 2;
      wgmma(totals[i % 2], as[i % 2][i / 2], tokens_at(stage.x, step), done + step > 0);
    }
    commit_products();
  }
  await_products<0>(widened);
}

#endif

}  // namespace step5::cuda::kernels
