// What the kernel for few rows is told. Outputs are cut into tiles, one block's work at a time, and
// those into strips, one for each warp. Inputs are cut into stretches, a few of which make a stage.
#pragma once

#include "ref_cpu/formats/nvfp4.hpp"
#include "ref_cuda/kernels/hopper.cuh"
#include "ref_cuda/kernels/products/products.hpp"

namespace step5::cuda::kernels {

constexpr int most_strips = 12;
constexpr int copying_warps = 2;
constexpr int most_stages = 16;

/// A stretch is a whole number of slabs of every operand.
struct Stretch {
  int inputs;
  int weight_slabs;
  int scale_bytes;  ///< in a row

  __host__ __device__ constexpr int weight_bytes() const { return weight_slabs * box_row_bytes; }
  __host__ __device__ constexpr int x_bytes() const { return inputs * sizeof(Bf16); }
  __host__ __device__ constexpr int x_slabs() const { return x_bytes() / box_row_bytes; }
};

__host__ __device__ constexpr Stretch stretch_of(WeightFormat format) {
  if (format == WeightFormat::nvfp4) return {nvfp4_block * chunk_bytes, 1, chunk_bytes};
  return {fp8_block, format == WeightFormat::bf16 ? 2 : 1, 0};
}

/// A block's shared memory, in bytes.
struct StageLayout {
  int stages;
  int stretches;   ///< in a stage
  int tile_turns;  ///< stages that a tile fills
  int stage_bytes;
  int x;             ///< where it stands in a stage, which begins with the weights
  int block_scales;  ///< NVFP4 only: where they stand in a stage
  int quantized;     ///< FP8 only: the whole input, after the stages
  int input_scales;  ///< FP8 only
};

/// Blocks form groups. A dense product has one. Experts have one for each use, with one token:
/// blockIdx.z is its input row, and blockIdx.y the use of that row.
struct StripJob {
  struct Target {
    Operand weights;
    Bf16* y;
    const float* scales;
    int outputs;
    int end_tile;  ///< tiles are numbered through all projections
  };

  /// The blocks of a cluster, which reads x once: 1, 2 or 4. All have as many tiles, so the last
  /// few may lie past the outputs.
  int sharing_blocks;
  int tiles;
  int tile_outputs;
  int strips;  ///< may reach past the tile
  int tokens;
  int stretches;
  StageLayout layout;
  Uses uses;
  const int* slots;
  Operand input;
  Target targets[most_projections];
  CUtensorMap x;
  CUtensorMap values[most_projections];
  CUtensorMap block_scales[most_projections];
};

}  // namespace step5::cuda::kernels
