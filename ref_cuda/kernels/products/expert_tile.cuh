// A warpgroup's share of an expert's tile: 128 outputs by one batch. Weights are the As, so that
// they can be widened in registers, and tokens the Bs, so that a small batch wastes little.
#pragma once

#include "ref_cuda/kernels/products/batches.hpp"
#include "ref_cuda/kernels/products/stores.cuh"
#include "ref_cuda/kernels/products/widen.cuh"

namespace step5::cuda::kernels {

constexpr int most_tokens = 128;
constexpr int group_halves = 2;
constexpr int group_outputs = group_halves * warpgroup_rows;
constexpr int tile_groups = 2;
constexpr int tile_outputs = tile_groups * group_outputs;
static_assert(group_outputs == fp8_block);

using TokenBox = Tile<most_tokens, box_row_bytes>;

// A stage for each format. Its multiply() takes the warpgroup's chains through the stage's inputs.
// Batches are rounded up to a multiple of its `granule`: each size costs a copy of the code.

struct alignas(1024) Bf16Stage {
  static constexpr int granule = 32;
  static constexpr int weight_bytes = box_row_bytes;

  Tile<tile_outputs, weight_bytes> weights;
  TokenBox x[1];
};

struct alignas(1024) Fp8Stage {
  static constexpr int granule = batch_granule;
  static constexpr int weight_bytes = box_row_bytes;

  Tile<tile_outputs, weight_bytes> weights;
  TokenBox x[2];
  float token_scales[most_tokens];
  float weight_scales[tile_groups];

  /// Puts the scales of a lane's four tokens in each 16 side by side.
  __device__ static int scale_place(int token) {
    return token / 16 * 16 + token % 8 / 2 * 4 + token / 8 % 2 * 2 + token % 2;
  }
};

struct alignas(1024) Nvfp4Stage {
  static constexpr int granule = 32;
  static constexpr int weight_bytes = box_row_bytes / 2;

  uint4 weights[tile_outputs][weight_bytes / chunk_bytes];
  TokenBox x[2];
  uint2 block_scales[tile_outputs][2];  // a box is at least a chunk wide: two stages' worth
};

#ifdef STEP5_HOPPER

constexpr int block_steps = fp8_block / dot16_width;

__device__ inline SharedRows tokens_at(const TokenBox (&x)[2], int step) {
  return SharedRows(x).after(step / box_steps * sizeof(TokenBox)).step(step % box_steps);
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

template <int Count>
__device__ void multiply(Sums (&totals)[group_halves][Count], Nvfp4Stage& stage, int group,
                         int done) {
#pragma unroll
  for (int half = 0; half < group_halves; ++half) {
    Fragment weights[block_steps];
#pragma unroll
    for (int lower = 0; lower < 2; ++lower) {
      const int row = first_warp_output(group, half) + Sums::a_row(2 * lower);
      const uint2 scales = stage.block_scales[row][done % 2];
#pragma unroll
      for (int column = 0; column < block_steps / 2; ++column) {
        const uint4 chunk = stage.weights[row][column];
        const std::uint32_t codes[] = {chunk.x, chunk.y, chunk.z, chunk.w};
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const int step = 2 * column + i / 2;
          weights[step].words[i % 2 * 2 + lower] = widen_byte(
              codes[i], lane_id() % 4, widen_scale(step < 4 ? scales.x : scales.y, step % 4));
        }
      }
    }
    begin_products(weights);
#pragma unroll
    for (int i = 0; i < block_steps; ++i) {
      wgmma(totals[half], weights[i], tokens_at(stage.x, i), done + i > 0);
    }
    commit_products();
    await_products<0>();
  }
}

#endif

}  // namespace step5::cuda::kernels
