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

constexpr int stages = 11;

struct Layout {
  Tile<block_queries * a_rows, box_row_bytes> queries[head_tiles];
  SlotTile tiles[stages];  // for each segment the keys' tiles, then the values'
  RingBarriers<1> query_turns;
  RingBarriers<stages> tile_turns;
};

#ifdef STEP5_HOPPER

__device__ SlotTile& tile_at(Layout& shared, unsigned turn) { return shared.tiles[turn % stages]; }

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

__device__ void fetch(const Attention& a, const WindowLaunch& plan, const Maps& maps,
                      Layout& shared) {
  unsigned turn = 0;
  for (int round = 0; Job::number(round) < plan.jobs; ++round) {
    const Job job(a, plan, round);
    Barrier& arrived = shared.query_turns.claim(round, sizeof shared.queries);
#pragma unroll 1
    for (int query = 0; query < block_queries; ++query) {
      for (int tile = 0; tile < head_tiles; ++tile) {
        copy_box_async(shared.queries[tile].chunk(query * a_rows, 0), maps.queries,
                       tile * tile_dims, job.group * plan.group_heads, job.first_row + query,
                       arrived);
      }
    }
    const SlotRange slots = job.seen_by_any(a);
    for (int segment = slots.first_segment(); segment < slots.end_segment(); ++segment) {
#pragma unroll 1
      for (int tile = 0; tile < 2 * head_tiles; ++tile, ++turn) {
        copy_box_async(&tile_at(shared, turn), tile < head_tiles ? maps.keys : maps.values,
                       job.group * release_head_dim + tile % head_tiles * tile_dims,
                       segment * segment_size - static_cast<int>(a.first_key), 0,
                       shared.tile_turns.claim(turn, sizeof(SlotTile)));
      }
    }
  }
}

__device__ void multiply_keys(Layout& shared, unsigned turn, int warpgroup, SlotSums& dots) {
#pragma unroll
  for (int tile = 0; tile < head_tiles; ++tile) shared.tile_turns.await(turn + tile);
  begin_products(dots);
#pragma unroll
  for (int tile = 0; tile < head_tiles; ++tile) {
    const SharedRows queries(shared.queries[tile].chunk(warpgroup * warpgroup_rows, 0));
    const SharedRows keys(&tile_at(shared, turn + tile));
#pragma unroll
    for (int step = 0; step < box_steps; ++step) {
      wgmma(dots, queries.step(step), keys.step(step), tile + step > 0);
    }
  }
  commit_products();
  await_products<0>(dots);
#pragma unroll
  for (int tile = 0; tile < head_tiles; ++tile) shared.tile_turns.release(turn + tile);
}

/// For a segment of which the warpgroup's queries all see everything. One tile's sums are merged
/// while the tensor cores are at the next.
__device__ void add_all_values(Layout& shared, unsigned turn, SegmentSoftmax& softmax,
                               const Factors& factors, DimSums (&weighted)[head_tiles]) {
  DimSums sums[2];
  const auto start = [&](int tile) {
    const SharedColumns values(&tile_at(shared, turn + tile));
    begin_products(sums[tile % 2]);
#pragma unroll
    for (int step = 0; step < segment_steps; ++step) {
      wgmma(sums[tile % 2], softmax.weights[step], values.step(step), step > 0);
    }
    commit_products();
  };
#pragma unroll
  for (int tile = 0; tile < head_tiles; ++tile) shared.tile_turns.await(turn + tile);
  start(0);
#pragma unroll
  for (int tile = 0; tile < head_tiles; ++tile) {
    if (tile + 1 < head_tiles) {
      start(tile + 1);
      await_products<1>(sums[tile % 2]);
    } else {
      await_products<0>(sums[tile % 2], softmax.weights);
    }
    shared.tile_turns.release(turn + tile);
    factors.merge(weighted[tile], sums[tile % 2]);
    pin(weighted[tile]);
  }
}

/// Otherwise each warp works alone, since it must clear the values that its query does not see.
__device__ void add_visible_values(Layout& shared, unsigned turn, const SegmentSoftmax& softmax,
                                   const Factors& factors, SlotRange visible,
                                   DimSums (&weighted)[head_tiles]) {
#pragma unroll
  for (int tile = 0; tile < head_tiles; ++tile) {
    shared.tile_turns.await(turn + tile);
    DimSums sums = {};
    softmax.weigh<TensorCores, true>(tile_at(shared, turn + tile), visible, sums);
    shared.tile_turns.release(turn + tile);
    factors.merge(weighted[tile], sums);
  }
}

/// Only the warpgroup that holds this takes exps. Left to themselves, both would want the tensor
/// cores at the same time, and then both the ordinary ones.
struct SoftmaxLock {
  __device__ void take() const {
    asm volatile("bar.sync %0, %1;" ::"r"(1 + warpgroup), "n"(warpgroups * warpgroup_threads)
                 : "memory");
  }
  __device__ void hand_over() const {
    asm volatile("bar.arrive %0, %1;" ::"r"(2 - warpgroup), "n"(warpgroups * warpgroup_threads)
                 : "memory");
  }

  int warpgroup;
};

__device__ void compute(const Attention& a, const WindowLaunch& plan, Layout& shared, Bf16* y) {
  const int query = __shfl_sync(all_lanes, warp_id(), 0);
  const int warpgroup = query / warpgroup_warps;
  const SoftmaxLock softmax_lock{warpgroup};
  if (warpgroup == 1) softmax_lock.hand_over();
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
    DimSums weighted[head_tiles] = {};
    shared.query_turns.await(round);
    for (int segment = slots.first_segment(); segment < slots.end_segment();
         ++segment, turn += 2 * head_tiles) {
      SlotSums dots;
      multiply_keys(shared, turn, warpgroup, dots);
      if (segment + 1 == slots.end_segment()) shared.query_turns.release(round);
      const SlotRange visible = own.within(segment);
      softmax_lock.take();
      pin(dots);
      SegmentSoftmax softmax(dots, visible, plan.scale);
      pin(softmax.weights);
      softmax_lock.hand_over();
      if (visible.none()) {
        for (int tile = head_tiles; tile < 2 * head_tiles; ++tile) {
          shared.tile_turns.await(turn + tile);
          shared.tile_turns.release(turn + tile);
        }
        continue;
      }
      const Factors factors = running.add(softmax);
      if (common.within(segment).all()) {
        add_all_values(shared, turn + head_tiles, softmax, factors, weighted);
      } else {
        add_visible_values(shared, turn + head_tiles, softmax, factors, visible, weighted);
      }
    }
    if (job.first_row + query >= a.rows.count) continue;
    constexpr int per_tile = tile_dims / b_rows;
    writer.write<head_tiles * per_tile>([&](int b) { return weighted[b / per_tile][b % per_tile]; },
                                        running.total, 0);
  }
  if (warpgroup == 0) softmax_lock.take();
}

#endif

__global__ void __launch_bounds__(threads, 1)
    windows_kernel(const __grid_constant__ Attention a, const __grid_constant__ WindowLaunch plan,
                   const __grid_constant__ Maps maps, Bf16* y) {
#ifdef STEP5_HOPPER
  Layout& shared = shared_memory<Layout>();
  if (threadIdx.x == 0) {
    shared.query_turns.init(block_queries);
    shared.tile_turns.init(block_queries);
  }
  __syncthreads();
  begin_kernel();
  if (warpgroup_id() == warpgroups) {
    release_registers<24>();
    if (threadIdx.x % warpgroup_threads == 0) fetch(a, plan, maps, shared);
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
