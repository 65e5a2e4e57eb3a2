// Attention to the windows of consecutive queries, on Hopper. A block takes eight queries of one
// group at a time. Each has a warp, so that four of them are the 64 rows of a wgmma, and one
// warpgroup's exp overlaps the other's products. A third warpgroup fetches keys and values.
#include "ref_cuda/kernels/attention/result.cuh"
#include "ref_cuda/kernels/attention/visible_keys.cuh"
#include "ref_cuda/kernels/ring.cuh"
#include "ref_cuda/kernels/wgmma.cuh"

namespace step5::cuda::kernels {
namespace {

constexpr int warpgroups = 2;
constexpr int block_queries = warpgroups * warpgroup_warps;
constexpr int threads = (warpgroups + 1) * warpgroup_threads;

struct Maps {
  CUtensorMap queries, keys, values;
};

struct WindowLaunch {
  int jobs;
  int row_tiles;
  int group_heads;
  float scale;
};

/// The values come in two parts, so that one's sums are merged while the other's are made. There is
/// no room for a second stage of the last part.
struct Layout {
  Tile<block_queries * a_rows, box_row_bytes> queries[head_tiles];
  SlotTile keys[2][head_tiles];
  SlotTile first_values[2][head_tiles - 1];
  SlotTile last_values[1][1];
  RingBarriers<1> query_turns;
  RingBarriers<2> key_turns;  // a turn is a segment
  RingBarriers<2> first_turns;
  RingBarriers<1> last_turns;
};

#ifdef STEP5_HOPPER

constexpr int tile_sums = tile_dims / b_rows;

/// A warp's Σ bf(e)·v, in the values' two parts.
struct HeadSums {
  Sums first[(head_tiles - 1) * tile_sums];
  Sums last[tile_sums];
};

/// Eight queries of one group. The longest jobs come first, and are dealt out back and forth.
struct Job {
  __device__ static int number(int round) {
    return round * gridDim.x + (round % 2 == 0 ? blockIdx.x : gridDim.x - 1 - blockIdx.x);
  }

  __device__ Job(const Attention& a, const WindowLaunch& plan, int round)
      : group(number(round) % static_cast<int>(a.heads.groups)),
        first_row((plan.row_tiles - 1 - number(round) / static_cast<int>(a.heads.groups)) *
                  block_queries) {}

  /// A query past the last one does that one's work again.
  __device__ SlotRange slots(const Attention& a, int query) const {
    return window_slots(a.rows.first + least<Index>(first_row + query, a.rows.count - 1), a.window);
  }

  __device__ SlotRange seen_by_any(const Attention& a) const {
    return {slots(a, 0).first, slots(a, block_queries - 1).end};
  }

  int group;
  int first_row;
};

__device__ void fetch_queries(const Attention& a, const WindowLaunch& plan, const CUtensorMap& map,
                              Layout& shared) {
  for (int round = 0; Job::number(round) < plan.jobs; ++round) {
    const Job job(a, plan, round);
    Barrier& arrived = shared.query_turns.claim(round, sizeof shared.queries);
#pragma unroll 1
    for (int query = 0; query < block_queries; ++query) {
      for (int tile = 0; tile < head_tiles; ++tile) {
        copy_box_async(shared.queries[tile].chunk(query * a_rows, 0), map, tile * tile_dims,
                       job.group * plan.group_heads, job.first_row + query, arrived);
      }
    }
  }
}

/// Keeps a ring filled with each segment's tiles from `first_tile` on.
template <int Stages, int Tiles>
__device__ void fetch_history(const Attention& a, const WindowLaunch& plan, const CUtensorMap& map,
                              int first_tile, SlotTile (&ring)[Stages][Tiles],
                              RingBarriers<Stages>& turns) {
  unsigned turn = 0;
  for (int round = 0; Job::number(round) < plan.jobs; ++round) {
    const Job job(a, plan, round);
    const SlotRange slots = job.seen_by_any(a);
#pragma unroll 1
    for (int segment = slots.first_segment(); segment < slots.end_segment(); ++segment, ++turn) {
      Barrier& arrived = turns.claim(turn, sizeof ring[0]);
      for (int tile = 0; tile < Tiles; ++tile) {
        copy_box_async(&ring[turns.stage(turn)][tile], map,
                       job.group * release_head_dim + (first_tile + tile) * tile_dims,
                       segment * segment_size - static_cast<int>(a.first_key), 0, arrived);
      }
    }
  }
}

/// A warp for each ring, so that none waits behind another.
__device__ void fetch(const Attention& a, const WindowLaunch& plan, const Maps& maps,
                      Layout& shared) {
  switch (warp_id() % warpgroup_warps) {
    case 0:
      return fetch_queries(a, plan, maps.queries, shared);
    case 1:
      return fetch_history(a, plan, maps.keys, 0, shared.keys, shared.key_turns);
    case 2:
      return fetch_history(a, plan, maps.values, 0, shared.first_values, shared.first_turns);
    default:
      return fetch_history(a, plan, maps.values, head_tiles - 1, shared.last_values,
                           shared.last_turns);
  }
}

__device__ void start_keys(Layout& shared, unsigned turn, int warpgroup, SlotSums& dots) {
  const SharedRows queries(shared.queries[0].chunk(warpgroup * warpgroup_rows, 0));
  const SharedRows keys(shared.keys[shared.key_turns.stage(turn)]);
  begin_products();
#pragma unroll
  for (int n = 0; n < head_tiles * box_steps; ++n) {
    const int tile = n / box_steps;
    wgmma(dots, queries.after(tile * sizeof shared.queries[0]).step(n % box_steps),
          keys.after(tile * sizeof(SlotTile)).step(n % box_steps), n > 0);
  }
  commit_products();
}

template <int Count>
__device__ void start_values(const SlotTile* tiles, const SegmentSoftmax& softmax,
                             Sums (&sums)[Count]) {
  const SharedColumns values(tiles, sizeof(SlotTile));
  begin_products();
#pragma unroll
  for (int step = 0; step < segment_steps; ++step) {
    wgmma(sums, softmax.weights[step], values.step(step), step > 0);
  }
  commit_products();
}

/// Starts both parts, and finds the factors meanwhile.
__device__ Factors start_values(Layout& shared, unsigned turn, SegmentSoftmax& softmax,
                                RunningTotals& running, HeadSums& sums) {
  shared.first_turns.await(turn);
  start_values(shared.first_values[shared.first_turns.stage(turn)], softmax, sums.first);
  shared.last_turns.await(turn);
  start_values(shared.last_values[0], softmax, sums.last);
  return running.add(softmax);
}

/// For a segment of which the warpgroup's queries all see everything, and that is not their last.
/// It makes the next one's `dots` too. The tensor cores are at work during every merge.
__device__ void add_all_values(Layout& shared, unsigned turn, int warpgroup,
                               SegmentSoftmax& softmax, RunningTotals& running, HeadSums& weighted,
                               SlotSums& dots) {
  HeadSums sums;
  const Factors factors = start_values(shared, turn, softmax, running, sums);
  shared.key_turns.await(turn + 1);
  await_products<1>(sums.first);
  factors.merge(weighted.first, sums.first);
  pin(weighted.first);
  SlotSums next;
  start_keys(shared, turn + 1, warpgroup, next);
  await_products<1>(sums.last, softmax.weights);
  shared.last_turns.release(turn);
  shared.first_turns.release(turn);
  factors.merge(weighted.last, sums.last);
  pin(weighted.last);
  await_products<0>(next);
  memcpy(dots, next, sizeof dots);
}

/// A value that a query does not see has a weight of zero, and changes its sums only if it is not
/// finite. Then the warp repeats the tiles alone, with such values cleared.
template <int Count>
__device__ void repeat_if_nan(const SlotTile* tiles, const SegmentSoftmax& softmax,
                              SlotRange visible, Sums (&sums)[Count]) {
  float top = 0.0F;
#pragma unroll
  for (int n = 0; n < 4 * Count; ++n) top = higher(top, sums[n / 4].values[n % 4]);
  if (!__any_sync(all_lanes, top != top)) [[likely]]
    return;
#pragma unroll
  for (int tile = 0; tile < Count / tile_sums; ++tile) {
    DimSums again = {};
    softmax.weigh<TensorCores, true>(tiles[tile], visible, again);
    memcpy(&sums[tile * tile_sums], again, sizeof again);
  }
}

__device__ void add_visible_values(Layout& shared, unsigned turn, SegmentSoftmax& softmax,
                                   RunningTotals& running, SlotRange visible, HeadSums& weighted) {
  Sums first[(head_tiles - 1) * tile_sums];
  const SlotTile* tiles = shared.first_values[shared.first_turns.stage(turn)];
  shared.first_turns.await(turn);
  start_values(tiles, softmax, first);
  const Factors factors = visible.none() ? Factors{} : running.add(softmax);
  await_products<0>(first);
  repeat_if_nan(tiles, softmax, visible, first);
  shared.first_turns.release(turn);
  if (!visible.none()) factors.merge(weighted.first, first);

  DimSums last;
  shared.last_turns.await(turn);
  start_values(shared.last_values[0], softmax, last);
  await_products<0>(last, softmax.weights);
  repeat_if_nan(shared.last_values[0], softmax, visible, last);
  shared.last_turns.release(turn);
  if (!visible.none()) factors.merge(weighted.last, last);
}

__device__ void compute(const Attention& a, const WindowLaunch& plan, Layout& shared, Bf16* y) {
  const int query = __shfl_sync(all_lanes, warp_id(), 0);
  const int warpgroup = query / warpgroup_warps;
  unsigned turn = 0;
  for (int round = 0; Job::number(round) < plan.jobs; ++round) {
    const Job job(a, plan, round);
    const SlotRange slots = job.seen_by_any(a);
    const SlotRange own = job.slots(a, query);
    const SlotRange common = {job.slots(a, (warpgroup + 1) * warpgroup_warps - 1).first,
                              job.slots(a, warpgroup * warpgroup_warps).end};
    const Index row = least<Index>(job.first_row + query, a.rows.count - 1);
    const Index first_head = first_head_of(a, row, job.group, plan.group_heads);
    const HeadWriter writer(a.gates, first_head, plan.group_heads, y);
    RunningTotals running;
    HeadSums weighted = {};
    const auto multiply_keys = [&](unsigned key_turn, SlotSums& dots) {
      shared.key_turns.await(key_turn);
      start_keys(shared, key_turn, warpgroup, dots);
      await_products<0>(dots);
    };
    SlotSums dots;
    shared.query_turns.await(round);
    multiply_keys(turn, dots);
    for (int segment = slots.first_segment();; ++segment) {
      const bool is_last = segment + 1 == slots.end_segment();
      shared.key_turns.release(turn);
      if (is_last) shared.query_turns.release(round);
      const SlotRange visible = own.within(segment);
      SegmentSoftmax softmax(dots, visible, plan.scale);
      pin(softmax.weights);
      if (!is_last && common.within(segment).all()) {
        add_all_values(shared, turn++, warpgroup, softmax, running, weighted, dots);
        continue;
      }
      add_visible_values(shared, turn++, softmax, running, visible, weighted);
      if (is_last) break;
      SlotSums next;
      multiply_keys(turn, next);
      memcpy(dots, next, sizeof dots);
    }
    if (job.first_row + query >= a.rows.count) continue;
    constexpr int in_first = (head_tiles - 1) * tile_sums;
    writer.write<head_tiles * tile_sums>(
        [&](int b) {
          return b < in_first ? weighted.first[b % in_first] : weighted.last[b % tile_sums];
        },
        running.total, 0);
  }
}

#endif

__global__ void __launch_bounds__(threads, 1)
    windows_kernel(const __grid_constant__ Attention a, const __grid_constant__ WindowLaunch plan,
                   const __grid_constant__ Maps maps, Bf16* y) {
#ifdef STEP5_HOPPER
  Layout& shared = shared_memory<Layout>();
  if (threadIdx.x == 0) {
    shared.query_turns.init(block_queries);
    shared.key_turns.init(block_queries);
    shared.first_turns.init(block_queries);
    shared.last_turns.init(block_queries);
  }
  __syncthreads();
  begin_kernel();
  if (warpgroup_id() == warpgroups) {
    release_registers<24>();
    if (lane_id() == 0) fetch(a, plan, maps, shared);
  } else {
    claim_registers<240>();
    compute(a, plan, shared, y);
  }
#endif
}

}  // namespace

void attend_to_windows(const Queue& queue, const Attention& a, Bf16* y) {
  const auto history_map = [&](Operand rows) {
    return box_map({rows.data, rows.pitch * a.heads.groups}, a.key_count, segment_size);
  };
  const Maps maps{
      box_map(a.queries, a.heads.count, a_rows, a.rows.count, a.heads.count * a.queries.pitch),
      history_map(a.keys), history_map(a.values)};
  const Index row_tiles = ceil_div(a.rows.count, block_queries);
  const WindowLaunch plan{static_cast<int>(row_tiles * a.heads.groups), static_cast<int>(row_tiles),
                          static_cast<int>(a.heads.per_group()), attention_scale(a.heads.dim)};
  launch(queue, {least<Index>(plan.jobs, queue.multiprocessors), threads, sizeof(Layout)},
         windows_kernel, a, plan, maps, y);
}

}  // namespace step5::cuda::kernels
