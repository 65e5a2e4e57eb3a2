// The kernel for few rows, whose speed is that of memory. A block takes a few tiles of outputs in
// turn. Two warps keep a ring of stages on its way, one with weights and one with inputs, and each
// of the others multiplies a strip.
#pragma once

#include "ref_cuda/kernels/products/strip.cuh"

namespace step5::cuda::kernels {

constexpr int most_strips = 8;
constexpr int copying_warps = 2;
constexpr int most_stages = 16;

/// Offsets in a block's shared memory, and in a stage.
struct RingLayout {
  int stages;
  int stretches;  ///< in a stage
  int stage_bytes;
  int x;             ///< in a stage, after the weights
  int block_scales;  ///< in a stage
  int quantized;     ///< FP8 only: the whole input, after the stages
  int input_scales;  ///< FP8 only
};

/// Blocks form groups. A dense product has one. Experts have one for each use, with one token.
struct StripJob {
  CUtensorMap values[most_projections];
  CUtensorMap block_scales[most_projections];
  CUtensorMap x;
  struct Target {
    Bf16* y;
    const float* scales;
    int outputs;
    int end_tile;  ///< tiles are numbered through all projections
  } targets[most_projections];
  Operand input;
  Uses uses;
  const int* slots;
  int groups;
  int group_blocks;
  int tiles;
  int block_tiles;
  int tile_outputs;
  int tokens;
  int stretches;
  RingLayout ring;
};

#ifdef STEP5_HOPPER

template <class AnyStrip>
class StripBlock {
  static constexpr bool is_fp8 = AnyStrip::format == WeightFormat::e4m3;
  static constexpr bool is_nvfp4 = AnyStrip::format == WeightFormat::nvfp4;

 public:
  struct Barriers {
    Barrier filled[most_stages];
    Barrier emptied[most_stages];
  };

  __device__ StripBlock(const StripJob& job, Barriers& barriers)
      : job_(job),
        ring_(job.ring),
        barriers_(barriers),
        group_(blockIdx.x / job.group_blocks),
        first_tile_(blockIdx.x % job.group_blocks * job.block_tiles),
        end_tile_(least(first_tile_ + job.block_tiles, job.tiles)) {}

  __device__ void run() {
    if (threadIdx.x < ring_.stages) {
      barriers_.filled[threadIdx.x].init(is_fp8 ? 1 : copying_warps);
      barriers_.emptied[threadIdx.x].init(strips());
      publish_barriers();
    }
    const bool copies_weights = threadIdx.x == strips() * warp_size;
    const bool copies_x = !is_fp8 && threadIdx.x == (strips() + 1) * warp_size;
    if (copies_weights) prefetch_map(job_.values[tile_at(first_tile_).target]);
    if (copies_x) prefetch_map(job_.x);
    __syncthreads();

    if (job_.uses.ids != nullptr) {
      await_inputs();
      expert_ = job_.uses.ids[group_];
      if (is_fp8 && warp_id() < strips()) quantize_input();
      slot_ = job_.slots == nullptr ? expert_ : job_.slots[expert_];
      if (slot_ < 0) return;
    }
    if (warp_id() < strips()) multiply();
    if (copies_weights) copy_weights();
    if (copies_x) copy_x();
  }

 private:
  struct TilePlace {
    int target;
    int first_output;
  };

  /// A place in the ring, and the parity of the round.
  struct Turn {
    int stage = 0;
    int parity = 0;
  };

  __device__ static constexpr StretchShape shape() { return stretch_of(AnyStrip::format); }
  __device__ static std::byte* shared(int offset) { return &shared_memory<std::byte>() + offset; }
  __device__ int strips() const { return job_.tile_outputs / AnyStrip::outputs; }
  __device__ int first_input_row() const { return group_ / job_.uses.per_input; }

  __device__ TilePlace tile_at(int tile) const {
    int target = 0;
    int first = 0;
    while (tile >= job_.targets[target].end_tile) first = job_.targets[target++].end_tile;
    return {target, (tile - first) * job_.tile_outputs};
  }

  __device__ void advance(Turn& turn) const {
    if (++turn.stage == ring_.stages) turn = {0, turn.parity ^ 1};
  }

  /// Calls fill(tile, first stretch, stage, barrier) as soon as each stage is free.
  template <class Fill>
  __device__ void keep_filled(int bytes, Fill fill) {
    Turn turn;
    for (int tile = first_tile_; tile < end_tile_; ++tile) {
      const TilePlace place = tile_at(tile);
      for (int first = 0; first < job_.stretches; first += ring_.stretches, advance(turn)) {
        barriers_.emptied[turn.stage].wait(turn.parity ^ 1);  // passes in the first round
        Barrier& filled = barriers_.filled[turn.stage];
        filled.arrive_expecting(bytes);
        fill(place, first, shared(turn.stage * ring_.stage_bytes), filled);
      }
    }
  }

  __device__ void copy_weights() {
    const std::uint64_t once = cache_policy(true);
    const std::uint64_t again = cache_policy(false);
    const int row_bytes = ring_.stretches * (shape().weight_bytes() + shape().scale_bytes);
    keep_filled(job_.tile_outputs * row_bytes, [&](TilePlace tile, int first, std::byte* stage,
                                                   Barrier& filled) {
      copy_slabs_async(stage, job_.values[tile.target],
                       {first * shape().weight_slabs, tile.first_output, slot_}, once, filled);
      if constexpr (is_nvfp4) {
        copy_slabs_async(stage + ring_.block_scales, job_.block_scales[tile.target],
                         {first, tile.first_output, slot_}, again, filled);
      }
    });
  }

  __device__ void copy_x() {
    const std::uint64_t policy = cache_policy(false);
    const int row = first_input_row();
    await_inputs();
    keep_filled(job_.tokens * ring_.stretches * shape().inputs * 2,
                [&](TilePlace, int first, std::byte* stage, Barrier& filled) {
                  copy_slabs_async(stage + ring_.x, job_.x, {first * shape().x_slabs(), row, 0},
                                   policy, filled);
                });
  }

  /// A thread takes a step's 16 inputs at a time, so eight lanes share a scale.
  __device__ void quantize_input() const {
    constexpr int block_steps = fp8_block / dot16_width;
    struct alignas(chunk_bytes) Step {
      Bf16 values[dot16_width];
    };
    const auto* x = reinterpret_cast<const Step*>(job_.input.row(first_input_row()));
    const int steps = job_.stretches * block_steps;
    const int threads = strips() * warp_size;
    for (int step = threadIdx.x; step - lane_id() < steps; step += threads) {
      const Step given = x[least(step, steps - 1)];
      float largest = 0.0F;
#pragma unroll
      for (const float value : given.values) largest = maximum(largest, fabsf(value));
      for (int half = block_steps / 2; half > 0; half /= 2) {
        largest = maximum(largest, __shfl_xor_sync(all_lanes, largest, half));
      }
      if (step >= steps) break;
      const float scale = activation_scale(largest);
      if (step % block_steps == 0)
        reinterpret_cast<float*>(shared(ring_.input_scales))[step / block_steps] = scale;
      std::uint32_t codes[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) codes[i] = encode_four(&given.values[4 * i], 1.0F / scale);
#pragma unroll
      for (int odd = 0; odd < 2; ++odd) {  // each to its widened_place()
        const auto pair = [&](int i) { return widen_odd_bytes(codes[i] << (odd ? 0 : 8)); };
        *reinterpret_cast<uint4*>(
            shared(ring_.quantized + permuted((2 * step + odd) * chunk_bytes))) = {
            pair(0), pair(1), pair(2), pair(3)};
      }
    }
    __syncwarp();
    asm volatile("bar.sync 1, %0;" ::"r"(threads) : "memory");
  }

  /// encode_e4m3() of four products.
  __device__ static std::uint32_t encode_four(const Bf16* values, float factor) {
    std::uint16_t pairs[2];
    for (int i = 0; i < 2; ++i) {
      asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;"
          : "=h"(pairs[i])
          : "f"(values[2 * i + 1] * factor), "f"(values[2 * i] * factor));
    }
    return pairs[0] | std::uint32_t{pairs[1]} << 16;
  }

  __device__ void multiply() {
    await_inputs();
    Turn turn;
    for (int tile = first_tile_; tile < end_tile_; ++tile) {
      const TilePlace place = tile_at(tile);
      const StripJob::Target& target = job_.targets[place.target];
      const int first_output = place.first_output + warp_id() * AnyStrip::outputs;
      const float g = is_fp8 || target.scales == nullptr ? 1.0F : target.scales[expert_];
      const Index scale_row = expert_ * ceil_div(target.outputs, fp8_block) +
                              least(first_output, target.outputs - 1) / fp8_block;
      const AnyStrip strip =
          multiply_strip(turn, is_fp8 ? target.scales + scale_row * job_.stretches : nullptr);
      strip.for_each_sum([&](int token, int output, float sum) {
        if (token >= job_.tokens || first_output + output >= target.outputs) return;
        target.y[Index{group_ + token} * target.outputs + first_output + output] = Bf16(sum * g);
      });
    }
  }

  __device__ AnyStrip multiply_strip(Turn& turn, const float* weight_scales) {
    const int first_row = warp_id() * AnyStrip::outputs;
    const int x_bytes = job_.tokens * shape().inputs * 2;
    AnyStrip strip;
    float lane_scale = 0;  // of one in the next 32 stretches
    for (int index = 0; index < job_.stretches; advance(turn)) {
      const std::byte* stage = shared(turn.stage * ring_.stage_bytes);
      Stretch stretch{
          .weights = stage + first_row * box_row_bytes,
          .block_scales = stage + ring_.block_scales + first_row * shape().scale_bytes,
          .outputs = job_.tile_outputs,
          .x = shared_address(is_fp8 ? shared(ring_.quantized) + index * x_bytes : stage + ring_.x),
          .tokens = is_fp8 ? 1 : job_.tokens};
      const int end = least(index + ring_.stretches, job_.stretches);
      // A stage of FP8 has a power of two of stretches.
      if (is_fp8 && index % warp_size == 0)
        lane_scale = weight_scales[least(index + lane_id(), job_.stretches - 1)];
      barriers_.filled[turn.stage].wait(turn.parity);
#pragma unroll 1
      for (; index < end; ++index) {
        if constexpr (is_fp8) {
          stretch.scale = reinterpret_cast<const float*>(shared(ring_.input_scales))[index] *
                          __shfl_sync(all_lanes, lane_scale, index);
        }
        strip.add(stretch);
        stretch.weights += job_.tile_outputs * shape().weight_bytes();
        stretch.block_scales += job_.tile_outputs * shape().scale_bytes;
        stretch.x += x_bytes;
      }
      __syncwarp();
      if (lane_id() == 0) barriers_.emptied[turn.stage].arrive();
    }
    return strip;
  }

  const StripJob& job_;
  const RingLayout& ring_;
  Barriers& barriers_;
  int group_;
  int first_tile_;
  int end_tile_;
  int expert_ = 0;
  int slot_ = 0;
};

#endif

template <class AnyStrip>
__global__ void __launch_bounds__((most_strips + copying_warps) * warp_size, 1)
    strip_kernel(const __grid_constant__ StripJob job) {
#ifdef STEP5_HOPPER
  __shared__ typename StripBlock<AnyStrip>::Barriers barriers;
  admit_next_kernel();
  StripBlock<AnyStrip>(job, barriers).run();
#endif
}

}  // namespace step5::cuda::kernels
