// Dense products that are bound by the tensor cores. Blocks stay for many tiles. In each, one
// thread keeps a ring of stages on their way, and each warpgroup multiplies 64 tokens, as As, by
// all of the tile's outputs.
#pragma once

#include <type_traits>

#include "ref_cuda/kernels/products/products.hpp"
#include "ref_cuda/kernels/products/stores.cuh"
#include "ref_cuda/kernels/ring.cuh"

namespace step5::cuda::kernels {

struct DenseTarget {
  CUtensorMap weights;
  void* y;
  const float* g;  ///< NVFP4 only
  const float* bias;
  int outputs;
  int box_bytes;     ///< of x and weights together: a box is no taller than its matrix
  int first_column;  ///< the columns of tiles are numbered through all targets
};

struct DenseWork {
  CUtensorMap x;
  DenseTarget targets[most_projections];
  int target_count;
  int rows;
  int tile_tokens;  ///< a multiple of 16, up to the shape's
  int stages;       ///< in each tile
  int stripes;      ///< of tiles
  int columns;
};

/// A stage is `Boxes` boxes deep. FP32 results are the router's, with a chain for each stage.
template <int Groups, int Outputs, int Boxes, class Result = Bf16>
struct DenseShape {
  static constexpr int tokens = Groups * warpgroup_rows;
  static constexpr int outputs = Outputs;
  static constexpr int boxes = Boxes;
  static constexpr int warps = Groups * warpgroup_warps;  // that multiply
  static constexpr int threads = (warps + 1) * warp_size;
  static constexpr bool is_router = std::is_same_v<Result, float>;
  static_assert(is_router ? Boxes * box_inputs == fp8_block : Outputs % box_inputs == 0);

  struct Stage {
    Tile<tokens, box_row_bytes> x[Boxes];
    Tile<outputs, box_row_bytes> weights[Boxes];
  };
  static constexpr int stages = (192 << 10) / sizeof(Stage);
};

#ifdef STEP5_HOPPER

template <class Shape>
class DenseBlock {
  using WarpSums = Sums[Shape::outputs / b_rows];

  struct Place {
    const DenseTarget& target;
    int row;
    int output;
  };

 public:
  __device__ void run(const DenseWork& work) {
    if (threadIdx.x == 0) {
      prefetch_map(work.x);
      prefetch_map(work.targets[0].weights);
      turnstile_.init(Shape::warps);
    }
    __syncthreads();
    begin_kernel();

    unsigned turn = 0;
    const int tiles = work.stripes * work.columns;
    if (warpgroup_id() * warpgroup_warps < Shape::warps) {
      for (int tile = blockIdx.x; tile < tiles; tile += gridDim.x) {
        WarpSums sums = {};
        multiply(sums, work.stages, turn);
        if (warp_id() * a_rows < work.tile_tokens) store(sums, place_of(work, tile), work.rows);
      }
    } else if (lane_id() == 0) {
      for (int tile = blockIdx.x; tile < tiles; tile += gridDim.x) {
        fetch(work, place_of(work, tile), turn);
      }
    }
  }

 private:
  /// Tiles run through a band of stripes before the next outputs, so that those which run at the
  /// same time share both weights and inputs in the cache.
  __device__ static Place place_of(const DenseWork& work, int tile) {
    constexpr int band_stripes = 16;
    const int band_tiles = band_stripes * work.columns;
    const int band_start = tile / band_tiles * band_stripes;
    const int band_size = least(band_stripes, work.stripes - band_start);
    const int column = tile % band_tiles / band_size;
    int index = work.target_count - 1;
    while (work.targets[index].first_column > column) --index;
    const DenseTarget& target = work.targets[index];
    return {target, (band_start + tile % band_tiles % band_size) * work.tile_tokens,
            (column - target.first_column) * Shape::outputs};
  }

  __device__ void fetch(const DenseWork& work, Place place, unsigned& turn) {
    for (int done = 0; done < work.stages; ++done, ++turn) {
      auto& stage = stages_[turnstile_.stage(turn)];
      Barrier& filled = turnstile_.claim(turn, Shape::boxes * place.target.box_bytes);
#pragma unroll
      for (int box = 0; box < Shape::boxes; ++box) {
        const int k = (done * Shape::boxes + box) * box_inputs;
        copy_box_async(&stage.x[box], work.x, k, place.row, 0, filled);
        copy_box_async(&stage.weights[box], place.target.weights, k, place.output, 0, filled);
      }
    }
  }

  __device__ void start_stage(WarpSums& sums, unsigned turn, int first_token, bool add) {
    auto& stage = stages_[turnstile_.stage(turn)];
    const SharedRows x(stage.x[0].chunk(first_token, 0));
    const SharedRows weights(stage.weights);
    turnstile_.await(turn);
    begin_products();
#pragma unroll
    for (int i = 0; i < Shape::boxes * box_steps; ++i) {
      const int box = i / box_steps;
      wgmma(sums, x.after(box * sizeof stage.x[0]).step(i % box_steps),
            weights.after(box * sizeof stage.weights[0]).step(i % box_steps), add || i > 0);
    }
    commit_products();
  }

  __device__ void multiply(WarpSums& sums, int stages, unsigned& turn) {
    const int first_token = warpgroup_id() * warpgroup_rows;
    pin(sums);
    if constexpr (Shape::is_router) {
      for (int done = 0; done < stages; ++done, ++turn) {
        WarpSums chains;
        start_stage(chains, turn, first_token, false);
        await_products<0>(chains);
        turnstile_.release(turn);
#pragma unroll
        for (int i = 0; i < Shape::outputs / 2; ++i) {
          sums[i / 4].values[i % 4] += chains[i / 4].values[i % 4];
        }
      }
    } else {
      for (int done = 0; done < stages; ++done, ++turn) {
        start_stage(sums, turn, first_token, true);
        await_products<1>();
        if (done > 0) turnstile_.release(turn - 1);
      }
      await_products<0>(sums);
      turnstile_.release(turn - 1);
    }
  }

  /// To one box's width of sums.
  __device__ static void add_bias(WarpSums& sums, int first, Place place) {
#pragma unroll
    for (int b = first; b < first + box_inputs / b_rows; ++b) {
      const int output =
          least(place.output + b * b_rows + Sums::b_row(0), place.target.outputs - 2);
      const float2 bias = *reinterpret_cast<const float2*>(place.target.bias + output);
#pragma unroll
      for (int i = 0; i < 4; ++i) sums[b].values[i] += i % 2 == 0 ? bias.x : bias.y;
    }
  }

  /// A warp's 16 rows. The copy engine could store them, but initcheck would not see it.
  __device__ void store(WarpSums& sums, Place place, int rows) {
    const DenseTarget& target = place.target;
    const int row = place.row + warp_id() * a_rows;
    if constexpr (!Shape::is_router) {
      const float g = target.g == nullptr ? 1.0F : *target.g;
#pragma unroll
      for (int i = 0; i < Shape::outputs / box_inputs; ++i) {
        auto& box = results_[warp_id()][i % 2];
        if (target.bias != nullptr) add_bias(sums, i * box_inputs / b_rows, place);
#pragma unroll
        for (int j = 0; j < box_inputs / b_rows; j += 2) {
          const Sums* pair = &sums[i * box_inputs / b_rows + j];
          store_squares<false>(box.chunk(lane_id() % 16, j + lane_id() / 16), pair[0], pair[1], g);
        }
        __syncwarp();
        const int column = lane_id() % box.row_chunks;
        const int output = place.output + i * box_inputs + column * b_rows;
#pragma unroll
        for (int first = 0; first < a_rows; first += warp_size / box.row_chunks) {
          const int token = first + lane_id() / box.row_chunks;
          const uint4 chunk = *box.chunk(token, column);
          Bf16* y = static_cast<Bf16*>(target.y) + Index{row + token} * target.outputs + output;
          if (row + token < rows && output < target.outputs) *reinterpret_cast<uint4*>(y) = chunk;
        }
      }
      __syncwarp();
    } else {
#pragma unroll
      for (int i = 0; i < Shape::outputs / 2; i += 2) {
        const float* pair = &sums[i / 4].values[i % 4];
        const Index token = row + Sums::a_row(i % 4);
        const int output = place.output + i / 4 * b_rows + Sums::b_row(0);
        if (token >= rows || output >= target.outputs) continue;
        static_cast<float2*>(target.y)[(token * target.outputs + output) / 2] = {pair[0], pair[1]};
      }
    }
  }

  typename Shape::Stage stages_[Shape::stages];
  Tile<a_rows, box_row_bytes> results_[Shape::warps][2];
  RingBarriers<Shape::stages> turnstile_;
};

#endif

template <class Shape>
__global__ void __launch_bounds__(Shape::threads, 1)
    dense_kernel(const __grid_constant__ DenseWork work) {
#ifdef STEP5_HOPPER
  shared_memory<DenseBlock<Shape>>().run(work);
#endif
}

}  // namespace step5::cuda::kernels
