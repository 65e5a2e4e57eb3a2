// One block's tile of a matrix product. Weights are the As and tokens the Bs, so that one token
// wastes little. Each sum is one chain in one register: K is never split.
#pragma once

#include "ref_cuda/kernels/products/widen.cuh"
#include "ref_cuda/kernels/tile.cuh"

namespace step5::cuda::kernels {

enum class Chain {
  whole,       ///< one chain over all inputs
  blocks,      ///< a fresh chain for each 128 inputs, added up in FP32
  fp8_blocks,  ///< the same with E4M3 weights, and scales
  nvfp4,       ///< one chain, with NVFP4 weights
};

/// A tile of Outputs × Tokens, shared out among a grid of warps, that takes Depth inputs a stage.
template <int Outputs, int Tokens, int Depth, int OutputWarps, int TokenWarps, int Stages>
struct TileShape {
  static constexpr int outputs = Outputs;
  static constexpr int tokens = Tokens;
  static constexpr int depth = Depth;
  static constexpr int output_warps = OutputWarps;
  static constexpr int token_warps = TokenWarps;
  static constexpr int stages = Stages;
  static constexpr int threads = OutputWarps * TokenWarps * warp_size;
};

/// What one tile multiplies. At the edges it has fewer outputs or tokens than its shape.
struct TileWork {
  Operand weights;       ///< from the tile's first output on
  Operand block_scales;  ///< NVFP4 only: likewise
  Operand x;
  int outputs;
  int tokens;
  int inputs;
  const float* weight_scales;  ///< FP8 only: the tile's row of them
  const float* input_scales;   ///< FP8 only: a row for each row of x
};

template <class Mma, class Shape, Chain chain>
class TileProduct {
  static constexpr bool is_fp8 = chain == Chain::fp8_blocks;
  static constexpr bool is_nvfp4 = chain == Chain::nvfp4;
  static constexpr bool is_whole = chain == Chain::whole || is_nvfp4;
  static constexpr int block_depth = is_whole ? Shape::depth : fp8_block;
  static constexpr int stage_blocks = Shape::depth / block_depth;
  static constexpr int slice_depth = 2 * dot16_width;  // what one load of Bs covers
  static constexpr int block_slices = block_depth / slice_depth;
  static constexpr int warp_as = Shape::outputs / Shape::output_warps / a_rows;
  static constexpr int warp_bs = Shape::tokens / Shape::token_warps / b_rows;
  static_assert(stage_blocks * block_depth == Shape::depth);
  static_assert(!is_fp8 || (fp8_block % Shape::outputs == 0 && Shape::tokens < Shape::threads));
  static_assert(!is_nvfp4 ||
                (Shape::depth == dot16_width * chunk_bytes && Shape::outputs <= Shape::threads));

  using WeightTile = Tile<Shape::outputs, Shape::depth*(is_nvfp4 ? 1 : is_fp8 ? 2 : 4) / 2>;
  using InputTile = Tile<Shape::tokens, Shape::depth * 2>;
  using WarpSums = Sums[warp_as][warp_bs];

  struct Stage {
    WeightTile weights;
    InputTile x;
    uint4 block_scales[is_nvfp4 ? Shape::outputs : 1];
    float scales[stage_blocks][Shape::tokens + 1];  // each token's, then the weights'
  };

 public:
  union Shared {
    Stage stages[Shape::stages];
    float sums[Shape::tokens][Shape::outputs + 4];  // the padding spreads a warp over the banks
  };

  /// Leaves the result in shared.sums. `row_of(token)` gives the token's row of x.
  template <class RowOf>
  __device__ static void run(Shared& shared, const TileWork& work, RowOf row_of) {
    const int blocks = (work.inputs + block_depth - 1) / block_depth;
    const int steps = (blocks + stage_blocks - 1) / stage_blocks;
    const TileFiller<WeightTile, Shape::threads> weights(
        work.weights, [&](int output) { return output < work.outputs ? output : -1; });
    const TileFiller<InputTile, Shape::threads> x(
        work.x, [&](int token) { return token < work.tokens ? row_of(token) : -1; });
    const float* scales = is_fp8 ? scales_to_copy(work, row_of, blocks) : nullptr;

    // Steps past the end copy zeros. Without a branch, copies can be issued among the products.
    Pipeline pipeline(shared.stages, [&](Stage& stage, int step) {
      weights.fill(stage.weights, step);
      x.fill(stage.x, step);
      if constexpr (is_nvfp4) fill_block_scales(stage, work, step);
      for (int i = 0; i < stage_blocks; ++i) {
        const int block = step * stage_blocks + i;
        if (scales == nullptr || block >= blocks) continue;
        copy_float_async(&stage.scales[i][threadIdx.x], scales + block);
      }
    });

    WarpSums totals = {};
    const bool has_work = first_token() < work.tokens && first_output() < work.outputs;
    for (int step = 0; step < steps; ++step) {
      const Stage& stage = pipeline.next();
      if (!has_work) {
        pipeline.refill();
        continue;
      }
#pragma unroll
      for (int block = 0; block < stage_blocks; ++block) {
        if (block > 0 && step * stage_blocks + block >= blocks) break;
        WarpSums fresh = {};
#pragma unroll
        for (int slice = 0; slice < block_slices; ++slice) {
          multiply(is_whole ? totals : fresh, stage, block * block_slices + slice);
          // Copies are issued once the tensor cores have something to do meanwhile.
          if (block == 0 && slice == 0) pipeline.refill();
        }
        if constexpr (!is_whole) add_block(totals, fresh, stage.scales[block]);
      }
    }

    pipeline.drain();  // the sums take the stages' place
    for_each_sum([&](int a, int b, int i) {
      shared.sums[token_of(b, i)][first_output() + a * a_rows + Sums::a_row(i)] =
          totals[a][b].values[i];
    });
    __syncthreads();
  }

 private:
  __device__ static int first_output() {
    return warp_id() % Shape::output_warps * warp_as * a_rows;
  }
  __device__ static int first_token() { return warp_id() / Shape::output_warps * warp_bs * b_rows; }
  __device__ static int token_of(int b, int i) {
    return first_token() + b * b_rows + Sums::b_row(i);
  }

  template <class Body>
  __device__ static void for_each_sum(Body body) {
#pragma unroll
    for (int a = 0; a < warp_as; ++a) {
#pragma unroll
      for (int b = 0; b < warp_bs; ++b) {
#pragma unroll
        for (int i = 0; i < 4; ++i) body(a, b, i);
      }
    }
  }

  /// Thread i copies column i of a stage's scales.
  template <class RowOf>
  __device__ static const float* scales_to_copy(const TileWork& work, RowOf row_of, int blocks) {
    const int column = threadIdx.x;
    if (column < work.tokens) return work.input_scales + row_of(column) * blocks;
    return column == Shape::tokens ? work.weight_scales : nullptr;
  }

  __device__ static void fill_block_scales(Stage& stage, const TileWork& work, int step) {
    const int output = threadIdx.x;
    if (output >= Shape::outputs) return;
    const bool present = output < work.outputs && step * chunk_bytes < work.block_scales.pitch;
    copy_chunk_async(&stage.block_scales[output],
                     work.block_scales.row(present ? output : 0) + step * chunk_bytes, present);
  }

  /// The As of a slice's two steps.
  __device__ static void load_weights(Fragment (&as)[2], const Stage& stage, int first_row,
                                      int slice) {
    if constexpr (is_nvfp4) {
#pragma unroll
      for (int lower = 0; lower < 2; ++lower) {
        const int row = first_row + Sums::a_row(2 * lower);
        const uint4 codes = *stage.weights.chunk(row, slice);
        const auto* words = reinterpret_cast<const std::uint32_t*>(&stage.block_scales[row]);
        const std::uint32_t scales = scale_factors(words[slice / 2], slice % 2);
        widen_codes({codes.x, codes.y}, block_scale(scales, 0), as[0], lower);
        widen_codes({codes.z, codes.w}, block_scale(scales, 1), as[1], lower);
      }
    } else if constexpr (is_fp8) {
      const Fragment codes = stage.weights.load_a(first_row, slice);
      for (int half = 0; half < 2; ++half) as[half] = widen(codes, half);
    } else {
      for (int half = 0; half < 2; ++half) {
        as[half] = stage.weights.load_a(first_row, 2 * slice + half);
      }
    }
  }

  /// Two steps of every chain.
  __device__ static void multiply(WarpSums& sums, const Stage& stage, int slice) {
    Fragment tokens[warp_bs];
#pragma unroll
    for (int b = 0; b < warp_bs; ++b) tokens[b] = stage.x.load_b(first_token() + b * b_rows, slice);
#pragma unroll
    for (int a = 0; a < warp_as; ++a) {
      Fragment weights[2];
      load_weights(weights, stage, first_output() + a * a_rows, slice);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
#pragma unroll
        for (int b = 0; b < warp_bs; ++b) Mma::mma(sums[a][b], weights[half], tokens[b], half);
      }
    }
  }

  __device__ static void add_block(WarpSums& totals, const WarpSums& block, const float* scales) {
    for_each_sum([&](int a, int b, int i) {
      const float scale = is_fp8 ? scales[token_of(b, i)] * scales[Shape::tokens] : 1.0F;
      totals[a][b].values[i] = fmaf(block[a][b].values[i], scale, totals[a][b].values[i]);
    });
  }
};

}  // namespace step5::cuda::kernels
