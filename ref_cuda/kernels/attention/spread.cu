// Attention for a few queries, on Hopper, where only latency counts. A block does one segment of
// one group of one query, with all its loads in flight at once. Up to eight such blocks form a
// cluster and merge their sums among themselves. More leave that to a second kernel.
#include <cooperative_groups.h>

#include "ref_cuda/kernels/attention/result.cuh"
#include "ref_cuda/kernels/attention/sight.cuh"
#include "ref_cuda/kernels/hopper.cuh"

namespace step5::cuda::kernels {
namespace {

/// A warp finds the e of one step's slots.
constexpr int warps = segment_steps;
constexpr int threads = warps * warp_size;
constexpr int largest_cluster = 8;

/// One segment's sums.
struct alignas(32) Partial {
  float2 top_and_total[a_rows];                       ///< the total is zero if no slot is visible
  float weighted[a_rows][release_head_dim + b_rows];  ///< padded against bank conflicts
};

struct Plan {
  int segments;
  int groups;
  int group_heads;
  float scale;
};

struct Layout {
  union {
    SlotTile keys[head_tiles];
    struct {
      float4 e[segment_size / b_rows][warp_size];
      uint4 weights[segment_steps][warp_size];
      Partial partial;
    } later;
  };
  SlotTile values[head_tiles];
  Tile<2 * a_rows, tile_dims * sizeof(Bf16)> queries[head_tiles];  // a turn's worth of rows
  alignas(16) float tops[a_rows][warps];
};

#ifdef STEP5_HOPPER

/// Most warps then take this many dimensions of the values, and the last one takes Σe.
constexpr int warp_dims = 32;

/// A warp merges `Pairs` × 64 dimensions of one head. Its lanes find the factors of all merges at
/// once, since the running maximum does not depend on the order in which it is taken.
template <int MostSegments, int Pairs, class PartialOf>
__device__ void merge_head(PartialOf partial_of, int segments, int head, int first_dim, float gate,
                           Bf16* y) {
  constexpr int rounds = (MostSegments + warp_size - 1) / warp_size;
  float2 own[rounds];
#pragma unroll
  for (int round = 0; round < rounds; ++round) {
    const int segment = round * warp_size + lane_id();
    own[round] = segment < segments ? partial_of(segment)->top_and_total[head] : float2{};
  }
  float2 added[MostSegments][Pairs];
#pragma unroll
  for (int segment = 0; segment < MostSegments; ++segment) {
    const float* row = partial_of(least(segment, segments - 1))->weighted[head] + first_dim;
#pragma unroll
    for (int pair = 0; pair < Pairs; ++pair) {
      added[segment][pair] = reinterpret_cast<const float2*>(row)[pair * warp_size + lane_id()];
    }
  }

  float top = -infinity();
  float total = 0.0F;
  float2 weighted[Pairs] = {};
#pragma unroll
  for (int round = 0; round < rounds; ++round) {
    const int count = least(warp_size, MostSegments - round * warp_size);
    float after = higher(top, own[round].x);
#pragma unroll
    for (int back = 1; back < count; back *= 2) {
      after = higher(after, __shfl_up_sync(all_lanes, after, back));
    }
    const float before = __shfl_up_sync(all_lanes, after, 1);
    Blend mine = Blend::between(lane_id() == 0 ? top : before, own[round].x);
    top = __shfl_sync(all_lanes, after, warp_size - 1);
    // An empty segment's sums are +0, and adding −0 changes nothing at all.
    if (own[round].y == 0.0F) mine = {1.0F, -0.0F};
#pragma unroll
    for (int lane = 0; lane < count; ++lane) {
      const int segment = round * warp_size + lane;
      const Blend merge = {__shfl_sync(all_lanes, mine.running_factor, lane),
                           __shfl_sync(all_lanes, mine.segment_factor, lane)};
      total = merge(total, __shfl_sync(all_lanes, own[round].y, lane));
#pragma unroll
      for (int pair = 0; pair < Pairs; ++pair) {
        const float2 sum = segment < segments ? added[segment][pair] : float2{};
        weighted[pair] = {merge(weighted[pair].x, sum.x), merge(weighted[pair].y, sum.y)};
      }
    }
  }
#pragma unroll
  for (int pair = 0; pair < Pairs; ++pair) {
    reinterpret_cast<std::uint32_t*>(y + first_dim)[pair * warp_size + lane_id()] =
        gated_pair(weighted[pair].x / total, weighted[pair].y / total, gate);
  }
}

/// L2 stays coherent, so a window may be asked for before the newest key has been written.
__device__ void prefetch_window(const Attention& a, Index row, int group, int nth_segment) {
  if (a.regions != nullptr || a.rows.scattered != nullptr) return;
  const SlotRange slots = window_slots(a.rows.first + row, a.window);
  const int slot = (slots.first_segment() + nth_segment) * segment_size + threadIdx.x / 2;
  if (!slots.contains(slot)) return;
  const Operand source = threadIdx.x % 2 == 0 ? a.keys : a.values;
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(
                   source.row((slot - a.first_key) * a.heads.groups + group)),
               "n"(release_head_dim * sizeof(Bf16)));
}

template <class AnyTile, class RowOf>
__device__ void request(AnyTile (&tiles)[head_tiles], Operand source, RowOf row_of) {
  const TileFiller<AnyTile, threads> filler(source, row_of);
#pragma unroll
  for (int tile = 0; tile < head_tiles; ++tile) filler.fill(tiles[tile], tile);
  asm volatile("cp.async.commit_group;" ::: "memory");
}

/// Waits for all threads' requests but the latest `Pending`.
template <int Pending>
__device__ void await_requests() {
  asm volatile("cp.async.wait_group %0;" ::"n"(Pending) : "memory");
  __syncthreads();
}

/// Leaves e and bf(e) in place of the keys, and gives the maximum of this lane's heads.
__device__ float2 find_weights(Layout& shared, SlotRange visible, float scale) {
  await_requests<2>();
  Fragment q[head_tiles][tile_dims / dot16_width];
#pragma unroll
  for (int step = 0; step < release_head_dim / dot16_width; ++step) {
    q[step / 4][step % 4] = shared.queries[step / 4].load_a(0, step % 4);
  }
  await_requests<1>();
  const int first_slot = warp_id() * dot16_width;
  Sums dots[2] = {};
#pragma unroll
  for (int slice = 0; slice < 2 * head_tiles; ++slice) {
    const Fragment k[2] = {shared.keys[slice / 2].load_b(first_slot, slice % 2),
                           shared.keys[slice / 2].load_b(first_slot + b_rows, slice % 2)};
#pragma unroll
    for (int n = 0; n < 4; ++n) {
      TensorCores::mma(dots[n % 2], q[slice / 2][slice % 2 * 2 + n / 2], k[n % 2], n / 2);
    }
  }
  mask_dots(dots, {visible.first - first_slot, visible.end - first_slot});
#pragma unroll
  for (int head = 0; head < 2; ++head) {
    const float largest = largest_dot(dots, head);
    if (lane_id() % 4 == 0) shared.tops[Sums::a_row(2 * head)][warp_id()] = largest;
  }
  __syncthreads();

  float top[2];
#pragma unroll
  for (int head = 0; head < 2; ++head) {
    const float(&tops)[warps] = shared.tops[Sums::a_row(2 * head)];
    top[head] = tops[0];
#pragma unroll
    for (int warp = 1; warp < warps; ++warp) top[head] = higher(top[head], tops[warp]);
    top[head] *= scale;
  }
  float4 e[2];
#pragma unroll
  for (int b = 0; b < 2; ++b) {
    const auto weight = [&](int i) { return weight_of(dots[b].values[i], scale, top[i / 2]); };
    e[b] = {weight(0), weight(1), weight(2), weight(3)};
    shared.later.e[2 * warp_id() + b][lane_id()] = e[b];
  }
  shared.later.weights[warp_id()][lane_id()] = {
      round_pair(e[0].x, e[0].y), round_pair(e[0].z, e[0].w), round_pair(e[1].x, e[1].y),
      round_pair(e[1].z, e[1].w)};
  return {top[0], top[1]};
}

__device__ void add_up_weights(const Layout& shared, float2 top, bool empty, Partial& partial) {
  float total[2] = {};
#pragma unroll
  for (const auto& lanes : shared.later.e) {
    const float4 e = lanes[lane_id()];
    total[0] = (total[0] + e.x) + e.y;
    total[1] = (total[1] + e.z) + e.w;
  }
#pragma unroll
  for (int head = 0; head < 2; ++head) {
    const float own_top = head == 0 ? top.x : top.y;
    const float sum =
        spoiled_by(own_top, fold_head(total[head], [](float a, float b) { return a + b; }));
    if (lane_id() % 4 == 0)
      partial.top_and_total[Sums::a_row(2 * head)] = {own_top, empty ? 0.0F : sum};
  }
}

__device__ void weigh_values(const Layout& shared, bool empty, Partial& partial) {
  const int first_dim = warp_id() * warp_dims;
  Sums sums[warp_dims / b_rows] = {};
#pragma unroll
  for (int step = 0; step < segment_steps; ++step) {
    const uint4 words = shared.later.weights[step][lane_id()];
    const Fragment weights = {words.x, words.y, words.z, words.w};
#pragma unroll
    for (int column = 0; column < warp_dims / 16; ++column) {
      const Fragment v = shared.values[first_dim / tile_dims].load_b_transposed(
          step * dot16_width, first_dim % tile_dims / 16 + column);
      TensorCores::mma(sums[2 * column], weights, v, 0);
      TensorCores::mma(sums[2 * column + 1], weights, v, 1);
    }
  }
#pragma unroll
  for (int n = 0; n < 2 * warp_dims / b_rows; ++n) {
    const int i = n % 2 * 2;
    float* pair = &partial.weighted[Sums::a_row(i)][first_dim + n / 2 * b_rows + Sums::b_row(i)];
    *reinterpret_cast<float2*>(pair) =
        empty ? float2{} : float2{sums[n / 2].values[i], sums[n / 2].values[i + 1]};
  }
}

#endif

template <bool Clustered>
__global__ void __launch_bounds__(threads)
    segment_kernel(const __grid_constant__ Attention a, Plan plan, Partial* partials, Bf16* y) {
#ifdef STEP5_HOPPER
  Layout& shared = shared_memory<Layout>();
  const int nth = blockIdx.x % plan.segments;
  const int group = blockIdx.x / plan.segments % plan.groups;
  const int row = blockIdx.x / plan.segments / plan.groups;
  const Index first_head = first_head_of(a, row, group, plan.group_heads);
  admit_next_kernel();
  prefetch_window(a, row, group, nth);
  await_inputs();

  request(shared.queries, a.queries,
          [&](int i) { return i < plan.group_heads ? first_head + i : -1; });
  const Sight sight(a, row, group);
  const SlotRange slots = sight.slots();
  const int segment = slots.first_segment() + nth;
  const auto row_of = [&](int i) { return sight.row_in(segment * segment_size + i, slots); };
  request(shared.keys, a.keys, row_of);
  request(shared.values, a.values, row_of);
  const int merged_head = warp_id() * plan.segments + nth;
  float gate = Clustered
                   ? gate_factor(a.gates, first_head + least(merged_head, plan.group_heads - 1))
                   : 0.0F;

  const SlotRange visible = slots.within(segment);
  const float2 top = find_weights(shared, visible, plan.scale);
  await_requests<0>();
  Partial& partial = Clustered ? shared.later.partial : partials[blockIdx.x];
  if (warp_id() == warps - 1) add_up_weights(shared, top, visible.none(), partial);
  if (warp_id() < release_head_dim / warp_dims) weigh_values(shared, visible.none(), partial);

  if constexpr (Clustered) {
    const auto cluster = cooperative_groups::this_cluster();
    cluster.sync();
    const auto partial_of = [&](int rank) { return cluster.map_shared_rank(&partial, rank); };
    for (int head = merged_head; head < plan.group_heads; head += warps * plan.segments) {
      if (head != merged_head) gate = gate_factor(a.gates, first_head + head);
      merge_head<largest_cluster, head_tiles>(partial_of, plan.segments, head, 0, gate,
                                              y + (first_head + head) * release_head_dim);
    }
    // No block's memory may go while another reads it. Nothing needs to be made visible.
    asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory");
  }
#endif
}

/// A block is a warp, for one tile of one head.
__global__ void __launch_bounds__(warp_size)
    merge_kernel(const Partial* partials, Plan plan, const Bf16* gates, Bf16* y) {
#ifdef STEP5_HOPPER
  const int head = blockIdx.x / head_tiles;
  const Partial* first = partials + Index{head / plan.group_heads} * plan.segments;
  begin_kernel();
  merge_head<most_spread_segments, 1>([&](int segment) { return first + segment; }, plan.segments,
                                      head % plan.group_heads, blockIdx.x % head_tiles * tile_dims,
                                      gate_factor(gates, head), y + Index{head} * release_head_dim);
#endif
}

}  // namespace

void attend_by_segment(const Queue& queue, const Attention& a, Bf16* y) {
  const Plan plan{static_cast<int>(a.segments), static_cast<int>(a.heads.groups),
                  static_cast<int>(a.heads.per_group()), attention_scale(a.heads.dim)};
  const Index blocks = a.rows.count * a.heads.groups * a.segments;
  if (a.segments <= largest_cluster) {
    launch(queue, {blocks, threads, sizeof(Layout), plan.segments}, segment_kernel<true>, a, plan,
           nullptr, y);
    return;
  }
  const auto partials = queue.scratch<Partial>(blocks);
  launch(queue, {blocks, threads, sizeof(Layout)}, segment_kernel<false>, a, plan, partials.get(),
         y);
  launch(queue, {a.rows.count * a.heads.count * head_tiles, warp_size}, merge_kernel,
         partials.get(), plan, a.gates, y);
}

}  // namespace step5::cuda::kernels
