// A block of the kernel for few rows, whose speed is that of memory. Two warps keep a ring of
// stages on its way, one with weights and one with inputs, and each of the others multiplies a
// strip.
#pragma once

#include "ref_cuda/kernels/products/strip.cuh"

#ifdef STEP5_HOPPER

namespace step5::cuda::kernels {

struct StageBarriers {
  Barrier filled[most_stages];
  Barrier freed[most_stages];
};

template <class Strip>
class StripBlock {
 public:
  __device__ StripBlock(const StripJob& job, StageBarriers& barriers)
      : job_(job),
        layout_(job.layout),
        barriers_(barriers),
        group_(blockIdx.x / job.group_blocks) {}

  __device__ void run() {
    const int warp = __shfl_sync(all_lanes, warp_id(), 0);  // the compiler then sees it is uniform
    if (__builtin_expect(warp == job_.strips, true)) {
      // Memory idles until the first copy starts, so this warp comes first and waits for no other.
      if (lane_id() == 0) prefetch_map(job_.values[0]);
      if (lane_id() < layout_.stages) {
        barriers_.filled[lane_id()].init(is_fp8 ? 1 : copying_warps);
        barriers_.freed[lane_id()].init(job_.strips);
        publish_barriers();
      }
      __syncwarp();
      asm volatile("bar.arrive 0, %0;" ::"r"(blockDim.x) : "memory");
      if (lane_id() == 0) copy_weights();
      return;
    }
    asm volatile("bar.sync 0, %0;" ::"r"(blockDim.x) : "memory");
    if (warp < job_.strips) return multiply();
    if (!is_fp8 && lane_id() == 0) copy_x();
  }

 private:
  static constexpr bool is_fp8 = Strip::format == WeightFormat::e4m3;

  struct TilePlace {
    int target;
    int first_output;
  };

  /// A place in the ring, and the parity of the round.
  struct Turn {
    int stage = 0;
    int parity = 0;
  };

  __device__ static constexpr Stretch stretch() { return stretch_of(Strip::format); }
  __device__ int first_tile() const { return blockIdx.x % job_.group_blocks; }
  __device__ int first_input_row() const { return group_ / job_.uses.per_input; }
  __device__ int expert() const { return job_.uses.ids == nullptr ? 0 : job_.uses.ids[group_]; }
  __device__ int slot_of(int expert) const {
    return job_.slots == nullptr ? expert : job_.slots[expert];
  }
  __device__ bool is_skipped() const { return job_.slots != nullptr && slot_of(expert()) < 0; }

  __device__ TilePlace tile_at(int tile) const {
    int target = 0;
    int first = 0;
    while (tile >= job_.targets[target].end_tile) first = job_.targets[target++].end_tile;
    return {target, (tile - first) * job_.tile_outputs};
  }

  __device__ void advance(Turn& turn) const {
    if (++turn.stage == layout_.stages) turn = {0, turn.parity ^ 1};
  }

  /// Calls fill(tile, first stretch, stage, barrier) as soon as each stage is free.
  template <class Fill>
  __device__ void keep_filled(int stretch_bytes, Fill fill) {
    Turn turn;
#pragma unroll 1
    for (int tile = first_tile(); tile < job_.tiles; tile += job_.group_blocks) {
      const TilePlace place = tile_at(tile);
#pragma unroll 1
      for (int first = 0; first < job_.stretches; first += layout_.stretches, advance(turn)) {
        barriers_.freed[turn.stage].wait(turn.parity ^ 1);  // passes in the first round
        Barrier& filled = barriers_.filled[turn.stage];
        filled.arrive_expecting(layout_.stretches * stretch_bytes);
        fill(place, first, shared_at(turn.stage * layout_.stage_bytes), filled);
      }
    }
  }

  __device__ void copy_weights() {
    const std::uint64_t once = cache_policy(true);
    const std::uint64_t again = cache_policy(false);
    if (job_.uses.ids != nullptr) {
      prefetch_map(job_.values[tile_at(first_tile()).target]);
      await_inputs();
    }
    const int slot = slot_of(expert());
    if (slot < 0) return;
    keep_filled(job_.tile_outputs * (stretch().weight_bytes() + stretch().scale_bytes),
                [&](TilePlace tile, int first, std::byte* stage, Barrier& filled) {
                  copy_slabs_async(stage, job_.values[tile.target],
                                   {first * stretch().weight_slabs, tile.first_output, slot}, once,
                                   filled);
                  if constexpr (Strip::format == WeightFormat::nvfp4) {
                    copy_slabs_async(stage + layout_.block_scales, job_.block_scales[tile.target],
                                     {first, tile.first_output, slot}, again, filled);
                  }
                });
  }

  __device__ void copy_x() {
    const std::uint64_t again = cache_policy(false);
    const int row = first_input_row();
    prefetch_map(job_.x);
    await_inputs();
    if (is_skipped()) return;
    keep_filled(job_.tokens * stretch().x_bytes(),
                [&](TilePlace, int first, std::byte* stage, Barrier& filled) {
                  copy_slabs_async(stage + layout_.x, job_.x, {first * stretch().x_slabs(), row, 0},
                                   again, filled);
                });
  }

  __device__ void multiply() {
    await_inputs();
    const int expert = this->expert();
    float next_scale = is_fp8 ? weight_scale(expert, first_tile()) : 0;
    if constexpr (is_fp8) Strip::quantize_input(job_, first_input_row());
    if (is_skipped()) return;
    Turn turn;
#pragma unroll 1
    for (int tile = first_tile(); tile < job_.tiles; tile += job_.group_blocks) {
      const TilePlace place = tile_at(tile);
      const StripJob::Target target = job_.targets[place.target];
      const int first_output = place.first_output + warp_id() * Strip::outputs;
      const int end_output = least(place.first_output + job_.tile_outputs, target.outputs);
      const float g = is_fp8 || target.scales == nullptr ? 1.0F : target.scales[expert];
      Strip strip(job_);
      if constexpr (is_fp8) {
        strip.weight_scale = next_scale;
        // A load waits behind the whole ring, so it starts a tile ahead.
        if (tile + job_.group_blocks < job_.tiles)
          next_scale = weight_scale(expert, tile + job_.group_blocks);
      }
#pragma unroll 1
      for (int first = 0; first < job_.stretches; first += layout_.stretches, advance(turn)) {
        barriers_.filled[turn.stage].wait(turn.parity);
        strip.add(turn.stage * layout_.stage_bytes,
                  least(layout_.stretches, job_.stretches - first));
        __syncwarp();
        if (lane_id() == 0) barriers_.freed[turn.stage].arrive();
      }
      store(strip, g, target, first_output, end_output);
    }
  }

  /// This lane's FP8 scale for this warp's strip.
  __device__ float weight_scale(int expert, int tile) const {
    const TilePlace place = tile_at(tile);
    const StripJob::Target& target = job_.targets[place.target];
    const int output = least(place.first_output + warp_id() * a_rows, target.outputs - 1);
    const Index row = expert * ceil_div(target.outputs, fp8_block) + output / fp8_block;
    return target.scales[row * job_.stretches + least(lane_id(), job_.stretches - 1)];
  }

  __device__ void store(const Strip& strip, float g, const StripJob::Target& target,
                        int first_output, int end_output) const {
    int first_token = 0;
#pragma unroll
    for (const Sums& sums : strip.sums) {
#pragma unroll
      for (int i = 0; i < 4 * Strip::outputs / a_rows; ++i) {
        const int token = first_token + Sums::b_row(i);
        const int output = first_output + Sums::a_row(i);
        if (token >= job_.tokens || output >= end_output) continue;
        target.y[Index{group_ + token} * target.outputs + output] = Bf16(sums.values[i] * g);
      }
      first_token += b_rows;
    }
  }

  const StripJob& job_;
  const StageLayout& layout_;
  StageBarriers& barriers_;
  int group_;
};

}  // namespace step5::cuda::kernels

#endif
