// A block of the kernel for few rows, whose speed is that of memory. Two warps keep a ring of
// stages on its way, one with weights and one with inputs, and each of the others multiplies a
// strip.
#pragma once

#include "ref_cuda/kernels/cluster.cuh"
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
        barriers_(hold_address(barriers)),
        group_(blockIdx.z * gridDim.y + blockIdx.y) {}

  __device__ void run() {
    const int warp = __shfl_sync(all_lanes, warp_id(), 0);  // the compiler then sees it is uniform
    if (__builtin_expect(warp == job_.strips, true)) {
      // Memory idles until the first copy starts, so this warp comes first.
      if (lane_id() == 0) {
        prefetch_map(job_.values[0]);
#pragma unroll  // with a lane for each, they would come one by one, each behind a fence
        for (int stage = 0; stage < most_stages; ++stage) {
          barriers_.filled[stage].init(is_fp8 ? 1 : copying_warps);
          barriers_.freed[stage].init(job_.strips * job_.sharing_blocks);
        }
        publish_barriers();
      }
      __syncwarp();
      if (shares_x()) {
        arrive_at_cluster();
        await_cluster();  // not later: racecheck would hold back the other blocks' arrivals
      } else {
        asm volatile("bar.arrive 0, %0;" ::"r"(blockDim.x) : "memory");
      }
      if (lane_id() == 0) copy_weights();
      return;
    }
    if (shares_x()) arrive_at_cluster();
    if (is_bf16 && warp < warpgroup_warps && job_.uses.ids == nullptr) prefetch();
    if (!is_fp8 && warp > job_.strips && lane_id() == 0) prefetch_map(job_.x);
    if (shares_x()) {
      await_cluster();
    } else {
      asm volatile("bar.sync 0, %0;" ::"r"(blockDim.x) : "memory");
    }
    if (warp < job_.strips) return multiply();
    if (!is_fp8 && lane_id() == 0) copy_x();
  }

 private:
  static constexpr bool is_bf16 = Strip::format == WeightFormat::bf16;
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
  __device__ bool shares_x() const { return is_bf16 && job_.sharing_blocks > 1; }
  __device__ static int first_tile() { return blockIdx.x; }
  __device__ static int next_tile(int tile) { return tile + gridDim.x; }
  __device__ static int first_input_row() { return blockIdx.z; }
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

  /// Plain requests reach memory half a microsecond before the copy engine's first. They ask for
  /// the start of each row of the first tile, and for this block's share of x.
  __device__ void prefetch() const {
    constexpr int row_lines = 4;
    const TilePlace tile = tile_at(first_tile());
    const StripJob::Target& target = job_.targets[tile.target];
    const int end = least(tile.first_output + job_.tile_outputs, target.outputs);
    const int byte = threadIdx.x % row_lines * line_bytes;
#pragma unroll 1
    for (int output = tile.first_output + threadIdx.x / row_lines; output < end;
         output += warpgroup_threads / row_lines) {
      if (byte < target.weights.pitch) prefetch_line(target.weights.row(output) + byte);
    }
    const int x_byte = (threadIdx.x * gridDim.x + blockIdx.x) * line_bytes;
    if (x_byte < job_.tokens * job_.input.pitch) prefetch_line(job_.input.data + x_byte);
  }

  /// Calls fill(tile, first stretch, stage, barrier) as soon as each stage is free.
  template <class Fill>
  __device__ void keep_filled(int stretch_bytes, Fill fill) {
    Turn turn;
#pragma unroll 1
    for (int tile = first_tile(); tile < job_.tiles; tile = next_tile(tile)) {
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
    await_inputs();
    if (is_skipped()) return;
    unsigned copier = blockIdx.x;  // the blocks of a cluster take turns
    keep_filled(job_.tokens * stretch().x_bytes(), [&](TilePlace, int first, std::byte* stage,
                                                       Barrier& filled) {
      const SlabPlace place{first * stretch().x_slabs(), row, 0};
      if (!shares_x()) {
        copy_slabs_async(stage + layout_.x, job_.x, place, again, filled);
      } else if ((copier++ & (job_.sharing_blocks - 1)) == 0) {
        copy_slabs_to_blocks(stage + layout_.x, job_.x, place, filled, job_.sharing_blocks);
      }
    });
  }

  /// A stage that is not filled again is not freed, since another block may have ended by then.
  __device__ void free_in_cluster(int stage, bool is_read) {
    arrive_in_blocks(barriers_.freed[stage], is_read && refills_ > 0 ? job_.sharing_blocks : 0);
    refills_ -= is_read;
  }

  /// Takes a strip through all stretches.
  __device__ void add_stages(Strip& strip, Turn& turn) {
    int last_stage = 0;
#pragma unroll 1
    for (int first = 0; first < job_.stretches; first += layout_.stretches, advance(turn)) {
      barriers_.filled[turn.stage].wait(turn.parity);
      strip.add(turn.stage * layout_.stage_bytes, least(layout_.stretches, job_.stretches - first));
      if constexpr (is_bf16) {
        free_in_cluster(last_stage, first > 0);
        last_stage = turn.stage;
      } else {
        __syncwarp();
        if (lane_id() == 0) barriers_.freed[turn.stage].arrive();
      }
    }
    if constexpr (is_bf16) {
      strip.finish();
      free_in_cluster(last_stage, true);
    }
  }

  __device__ void multiply() {
    refills_ = -layout_.stages;
#pragma unroll 1
    for (int tile = first_tile(); tile < job_.tiles; tile = next_tile(tile))
      refills_ += layout_.tile_turns;
    await_inputs();
    const int expert = this->expert();
    float next_scale = is_fp8 ? weight_scale(expert, first_tile()) : 0;
    if constexpr (is_fp8) Strip::quantize_input(job_, first_input_row());
    if (is_skipped()) return;
    Turn turn;
#pragma unroll 1
    for (int tile = first_tile(); tile < job_.tiles; tile = next_tile(tile)) {
      const TilePlace place = tile_at(tile);
      const StripJob::Target target = job_.targets[place.target];
      const int first_output = place.first_output + warp_id() * Strip::outputs;
      const int end_output = least(place.first_output + job_.tile_outputs, target.outputs);
      const float g = is_fp8 || target.scales == nullptr ? 1.0F : target.scales[expert];
      Strip strip(job_);
      if constexpr (is_fp8) {
        strip.weight_scale = next_scale;
        // A load waits behind the whole ring, so it starts a tile ahead.
        if (next_tile(tile) < job_.tiles) next_scale = weight_scale(expert, next_tile(tile));
      }
      add_stages(strip, turn);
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
  int refills_ = 0;  // still to come
};

}  // namespace step5::cuda::kernels

#endif
