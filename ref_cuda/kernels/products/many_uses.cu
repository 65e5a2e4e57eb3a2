// Experts that have many uses. A tile is one batch by 256 outputs. Tiles differ in cost, so blocks
// claim them one by one. In each block a warp claims and describes the next tile, a second keeps a
// ring of stages on their way, and two warpgroups multiply.
#include "ref_cuda/kernels/products/expert_tile.cuh"
#include "ref_cuda/kernels/products/few_rows.hpp"
#include "ref_cuda/kernels/products/gather.hpp"
#include "ref_cuda/kernels/products/many_rows.hpp"
#include "ref_cuda/kernels/ring.cuh"

namespace step5::cuda::kernels {
namespace {

constexpr int block_threads = (tile_groups + 1) * warpgroup_threads;

template <class Stage>
constexpr int stage_boxes = sizeof(Stage::x) / sizeof(Stage::x[0]);
constexpr int most_tokens = Nvfp4Stage::most_tokens;  // of any format

struct Stack {
  CUtensorMap values;
  CUtensorMap block_scales;
  const float* scales;
  Bf16* y;
};

struct Work {
  CUtensorMap x[most_tokens / batch_granule];  ///< for boxes of one granule of tokens, two, …
  Stack stacks[2];
  const int* slots;
  const Batch* batches;
  const int* sorted_uses;
  const float* token_scales;
  int* claimed_tiles;
  Index places;
  int batch_count;
  int outputs;
  int stack_columns;  ///< tiles across one stack's outputs
  int columns;
  int stages;  ///< in each tile
};

#ifdef STEP5_HOPPER

constexpr int multiplying_warps = tile_groups * warpgroup_warps;

struct Job {
  Batch batch;  ///< empty when all tiles are taken
  int slot;
  int stack;
  int first_output;
  float g;
  int uses[most_tokens];
};

template <class Stage>
struct Shared {
  using Results = Tile<Stage::result_tokens, group_outputs * sizeof(Bf16)>;
  static constexpr int stage_count = ((224 << 10) - tile_groups * sizeof(Results)) / sizeof(Stage);

  Stage stages[stage_count];
  Results results[tile_groups];
  Job jobs[2];
  RingBarriers<stage_count> stage_turns;
  RingBarriers<2> job_turns;
};

struct Claim {
  Batch batch;
  int column;
};

/// An expert's tiles run through its batches before the next outputs, so that the blocks which read
/// the same weights do so at the same time.
__device__ Claim claim_tile(const Work& work) {
  const int tile = __shfl_sync(all_lanes, lane_id() == 0 ? atomicAdd(work.claimed_tiles, 1) : 0, 0);
  const int index = tile / work.columns;
  if (index >= work.batch_count) return {};
  const int first = index - work.batches[index].part;
  const int parts = work.batches[index].parts;
  const int within = tile - first * work.columns;
  return {work.batches[first + within % parts], within / parts};
}

template <class Stage>
__device__ void claim_tiles(const Work& work, Shared<Stage>& shared) {
  for (unsigned turn = 0;; ++turn) {
    shared.job_turns.await_free(turn);
    Claim claim;
    int slot;
    const Batch& batch = claim.batch;
    do {
      claim = claim_tile(work);
      slot = work.slots == nullptr ? batch.expert : work.slots[batch.expert];
    } while (batch.count > 0 && slot < 0);

    Job& job = shared.jobs[shared.job_turns.stage(turn)];
    if (lane_id() == 0) {
      job.batch = batch;
      job.slot = slot;
      job.stack = claim.column / work.stack_columns;
      job.first_output = claim.column % work.stack_columns * tile_outputs;
      const float* g =
          Stage::format == WeightFormat::e4m3 ? nullptr : work.stacks[job.stack].scales;
      job.g = g == nullptr ? 1.0F : g[batch.expert];
    }
    for (int token = lane_id(); token < batch.count; token += warp_size) {
      job.uses[token] = work.sorted_uses[batch.first + token];
    }
    shared.job_turns.filled(turn).arrive();
    if (batch.count == 0) return;
  }
}

/// Calls body(job, its batch's size rounded up) for each of this block's tiles.
template <class Stage, class Body>
__device__ void for_each_job(Shared<Stage>& shared, Body body) {
  for (unsigned turn = 0;; ++turn) {
    shared.job_turns.await(turn);
    const Job& job = shared.jobs[shared.job_turns.stage(turn)];
    const int count = __shfl_sync(all_lanes, job.batch.count, 0);
    if (count == 0) return;
    body(job, (count + Stage::granule - 1) / Stage::granule * Stage::granule);
    shared.job_turns.release_lane(turn);
  }
}

/// Every lane arrives at `filled` once its scales have.
__device__ void fetch_scales(const Work& work, const Job& job, int block, Fp8Stage& stage,
                             Barrier& filled) {
  const float* token_scales = work.token_scales + block * work.places + job.batch.first;
#pragma unroll 1
  for (int token = lane_id(); token < job.batch.count; token += warp_size) {
    copy_float_async(&stage.token_scales[Fp8Stage::scale_place(token)], token_scales + token);
  }
  const int rows = (work.outputs + group_outputs - 1) / group_outputs;
  const int row = job.first_output / group_outputs + lane_id();
  if (lane_id() < tile_groups && row < rows) {
    copy_float_async(
        &stage.weight_scales[lane_id()],
        work.stacks[job.stack].scales + (job.batch.expert * rows + row) * work.stages + block);
  }
  asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(filled.address())
               : "memory");
}

template <class Stage>
__device__ void fetch(const Work& work, Shared<Stage>& shared) {
  constexpr bool is_nvfp4 = Stage::format == WeightFormat::nvfp4;
  unsigned turn = 0;
  for_each_job(shared, [&](const Job& job, int tokens) {
    const Stack& stack = work.stacks[job.stack];
    const int bytes = tile_outputs * (Stage::weight_bytes + (is_nvfp4 ? chunk_bytes : 0)) +
                      stage_boxes<Stage> * tokens * box_row_bytes;
    const CUtensorMap& x = work.x[tokens / Stage::granule - 1];
    for (int done = 0; done < work.stages; ++done, ++turn) {
      Stage& stage = shared.stages[shared.stage_turns.stage(turn)];
      shared.stage_turns.await_free(turn);
      if (lane_id() == 0) {
        Barrier& filled = shared.stage_turns.claim(turn, bytes);
        copy_box_async(&stage.weights, stack.values, done * Stage::weight_bytes / 2,
                       job.first_output, job.slot, filled);
        if constexpr (is_nvfp4) {
          copy_box_async(stage.scale_pairs, stack.block_scales, done / 2 * chunk_bytes / 2,
                         job.first_output, job.slot, filled);
        }
#pragma unroll
        for (int box = 0; box < stage_boxes<Stage>; ++box) {
          copy_box_async(&stage.x[box], x, (done * stage_boxes<Stage> + box) * box_inputs,
                         job.batch.first, 0, filled);
        }
      }
      __syncwarp();
      if constexpr (Stage::format == WeightFormat::e4m3) {
        fetch_scales(work, job, done, stage, shared.stage_turns.filled(turn));
      }
    }
  });
}

/// Turns the sums over in shared memory, and writes each token's row where its use belongs.
template <int Count, class Results>
__device__ void store(const Sums (&totals)[group_halves][Count], const Work& work, const Job& job,
                      int group, Results& results) {
  constexpr int result_tokens = Results::rows;

  const int column = threadIdx.x % Results::row_chunks;
  const int output = job.first_output + group * group_outputs + column * b_rows;
  Bf16* y = work.stacks[job.stack].y + output;
#pragma unroll
  for (int first = 0; first < Count * b_rows; first += result_tokens) {
    sync_warpgroup(group);
#pragma unroll
    for (int token = 0; token < least(result_tokens, Count * b_rows - first); token += 16) {
#pragma unroll
      for (int half = 0; half < group_halves; ++half) {
        const Sums* sums = &totals[half][(first + token) / b_rows];
        store_squares<true>(results.chunk(token + lane_id() / 16 * 8 + lane_id() % 8,
                                          first_warp_output(0, half) / 8 + lane_id() / 8 % 2),
                            sums[0], sums[1], job.g);
      }
    }
    sync_warpgroup(group);
    constexpr int turn_tokens = warpgroup_threads / Results::row_chunks;
#pragma unroll
    for (int turn = 0; turn < least(result_tokens, Count * b_rows - first) / turn_tokens; ++turn) {
      const int token = turn * turn_tokens + threadIdx.x % warpgroup_threads / Results::row_chunks;
      uint4* to = reinterpret_cast<uint4*>(y + Index{job.uses[first + token]} * work.outputs);
      const uint4 chunk = *results.chunk(token, column);
      if (first + token < job.batch.count && output < work.outputs) *to = chunk;
    }
  }
}

/// Goes on to the copy of itself that is compiled for `tokens`.
template <int Tokens, class Stage>
__device__ void multiply_tile(const Work& work, Shared<Stage>& shared, const Job& job, int tokens,
                              int group, unsigned& turn) {
  if constexpr (Tokens < Stage::most_tokens) {
    if (tokens > Tokens) {
      return multiply_tile<Tokens + Stage::granule>(work, shared, job, tokens, group, turn);
    }
  }
  constexpr bool runs_on = Stage::format == WeightFormat::bf16;
  Sums totals[group_halves][Tokens / b_rows] = {};
  pin(totals);
#pragma unroll 1
  for (int done = 0; done < work.stages; ++done, ++turn) {
    shared.stage_turns.await(turn);
    multiply(totals, shared.stages[shared.stage_turns.stage(turn)], group, done);
    if constexpr (runs_on) await_products<1>();
    if (!runs_on || done > 0) shared.stage_turns.release_lane(runs_on ? turn - 1 : turn);
  }
  await_products<0>(totals);
  if (runs_on) shared.stage_turns.release_lane(turn - 1);
  store(totals, work, job, group, shared.results[group]);
}

#endif

template <class Stage>
__global__ void __launch_bounds__(block_threads, 1)
    many_uses_kernel(const __grid_constant__ Work work) {
#ifdef STEP5_HOPPER
  auto& shared = shared_memory<Shared<Stage>>();
  if (threadIdx.x == 0) {
    shared.stage_turns.init(multiplying_warps * warp_size,
                            Stage::format == WeightFormat::e4m3 ? warp_size : 0);
    shared.job_turns.init((multiplying_warps + 1) * warp_size, warp_size - 1);
  }
  __syncthreads();
  begin_kernel();
  const int group = warpgroup_id();
  if (group == tile_groups) {
    release_registers<40>();
    if (warp_id() == multiplying_warps) fetch(work, shared);
    if (warp_id() == multiplying_warps + 1) claim_tiles(work, shared);
  } else {
    claim_registers<232>();
    unsigned turn = 0;
    for_each_job(shared, [&](const Job& job, int tokens) {
      multiply_tile<Stage::granule>(work, shared, job, tokens, group, turn);
    });
  }
#endif
}

template <class Stage>
void multiply_as(const Queue& queue, const ProductInput& input, const Uses& uses,
                 std::span<const Projection> projections) {
  const Gathered gathered = gather(queue, input, uses, Stage::most_tokens, Stage::format);
  const Index outputs = projections[0].weights.outputs;
  const Index places = input.rows * uses.per_input;
  Work work{.slots = projections[0].weights.slots,
            .batches = gathered.batches.list.get(),
            .sorted_uses = gathered.batches.sorted_uses.get(),
            .token_scales = gathered.scales.get(),
            .claimed_tiles = gathered.counter.get(),
            .places = places,
            .batch_count = static_cast<int>(gathered.batches.count),
            .outputs = static_cast<int>(outputs),
            .stack_columns = static_cast<int>(ceil_div(outputs, tile_outputs)),
            .stages = static_cast<int>(ceil_div(input.width, stage_boxes<Stage> * box_inputs))};
  for (int i = 0; i < Stage::most_tokens / Stage::granule; ++i) {
    work.x[i] = box_map(gathered.x, places, (i + 1) * Stage::granule);
  }
  for (Stack* stack = work.stacks; const auto& [weights, y] : projections) {
    *stack = Stack{.values = box_map(weights.values, outputs, tile_outputs, weights.count,
                                     weights.stride, Stage::weight_bytes),
                   .scales = weights.scales,
                   .y = y};
    if (weights.format == WeightFormat::nvfp4) {
      stack->block_scales = box_map(weights.block_scales, outputs, tile_outputs, weights.count,
                                    weights.block_scale_stride, chunk_bytes);
    }
    work.columns += work.stack_columns;
    ++stack;
  }
  const Index blocks = least(gathered.batches.count * work.columns, queue.multiprocessors);
  launch(queue, {blocks, block_threads, static_cast<std::size_t>(queue.shared_bytes)},
         many_uses_kernel<Stage>, work);
}

}  // namespace

bool try_many_use_expert_linear(const Queue& queue, const ProductInput& input, const Uses& uses,
                                std::span<const Projection> projections) {
  if (!can_store_chunks(queue, input, projections) || input.rows * uses.per_input <= few_rows) {
    return false;
  }
  const WeightFormat format = projections[0].weights.format;
  const auto multiply = format == WeightFormat::bf16   ? multiply_as<Bf16Stage>
                        : format == WeightFormat::e4m3 ? multiply_as<Fp8Stage>
                                                       : multiply_as<Nvfp4Stage>;
  multiply(queue, input, uses, projections);
  return true;
}

}  // namespace step5::cuda::kernels
