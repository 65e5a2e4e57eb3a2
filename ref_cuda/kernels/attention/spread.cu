// Attention for a few queries, on Hopper, where only latency counts. A block does one segment of
// one group of one query, with all its loads in flight at once. Up to eight such blocks form a
// cluster, and share the merging of their sums. More leave that to a second kernel.
#include <cooperative_groups.h>

#include "ref_cuda/kernels/attention/loader.cuh"
#include "ref_cuda/kernels/attention/partials.cuh"
#include "ref_cuda/kernels/attention/visible_keys.cuh"
#include "ref_cuda/kernels/cluster.cuh"

namespace step5::cuda::kernels {
namespace {

/// A warp finds the e of one step's slots.
constexpr int warps = segment_steps;
constexpr int threads = warps * warp_size;
static_assert(threads == loader_threads);
constexpr int largest_cluster = 8;

struct SpreadLaunch {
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
    } later;
  };
  SlotTile values[head_tiles];
  Tile<a_rows, tile_dims * sizeof(Bf16)> queries[head_tiles];
  alignas(16) float tops[a_rows][warps];
  alignas(16) int ends[warps];
};

struct ClusterLayout : Layout {
  /// Of every segment, for the heads that this block merges.
  Partial received[a_rows + largest_cluster - 1];
};

#ifdef STEP5_HOPPER

/// Most warps then take this many dimensions of the values, and the last one takes Σe.
constexpr int warp_dims = 32;
constexpr int most_listed = most_spread_segments * segment_size / release_region;

__device__ void request_queries(Layout& shared, const std::byte* first, int group_heads) {
  const int head = threadIdx.x / SlotTile::row_chunks;
  if (head < a_rows) {
#pragma unroll
    for (int tile = 0; tile < head_tiles; ++tile) {
      copy_chunk_async(
          shared.queries[tile].chunk(head, Loader::column()),
          first + (head * head_tiles + tile) * SlotTile::row_bytes + Loader::column() * chunk_bytes,
          head < group_heads);
    }
  }
  commit_copies();
}

/// VisibleKeys::slots(), by the whole block.
__device__ int end_of_slots(Layout& shared, const int* list, int listed, int position) {
  int end = listed * release_region;
#pragma unroll
  for (int first = 0; first < most_listed; first += threads) {
    const int place = least<int>(first + threadIdx.x, listed - 1);
    end = min(end, end_at(place, list[place], release_region, position));
  }
  end = __reduce_min_sync(all_lanes, end);
  if (lane_id() == 0) shared.ends[warp_id()] = end;
  __syncthreads();
#pragma unroll
  for (const int other : shared.ends) end = min(end, other);
  return end;
}

/// Waits for all threads' requests but the latest `Pending`.
template <int Pending>
__device__ void await_requests() {
  await_copies<Pending>();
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
    const auto weight = [&](int i) { return decay(dots[b].values[i] * scale - top[i / 2]); };
    e[b] = {weight(0), weight(1), weight(2), weight(3)};
    shared.later.e[2 * warp_id() + b][lane_id()] = e[b];
  }
  shared.later.weights[warp_id()][lane_id()] = {
      round_pair(e[0].x, e[0].y), round_pair(e[0].z, e[0].w), round_pair(e[1].x, e[1].y),
      round_pair(e[1].z, e[1].w)};
  return {top[0], top[1]};
}

/// `partials` are those of this lane's two heads.
__device__ void add_up_weights(const Layout& shared, float2 top, bool empty,
                               Partial* const (&partials)[2]) {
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
    if (lane_id() % 4 == 0) partials[head]->top_and_total = {own_top, empty ? 0.0F : sum};
  }
}

/// Slots that are not visible have a weight and a value of zero.
__device__ void weigh_values(const Layout& shared, Partial* const (&partials)[2]) {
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
    const float* pair = &sums[n / 2].values[n % 2 * 2];
    partials[n % 2]->weighted[(first_dim + Sums::b_row(0)) / 2 + n / 2 * b_rows / 2] = {pair[0],
                                                                                        pair[1]};
  }
}

/// Starts all loads of the block's segment, which is its query's `nth`. Gives the visible slots.
template <bool Listed>
__device__ SlotRange request_segment(const Attention& a, int row, int group, int nth,
                                     Index first_head, int group_heads, Layout& shared) {
  const int position = static_cast<int>(a.rows.first) + row;
  const std::byte* queries = a.queries.row(first_head);
  const auto request = [&](const Loader& loader) {
    loader.request(shared.keys, a.keys);
    loader.request(shared.values, a.values);
  };
  if constexpr (Listed) {
    const int* list = VisibleKeys(a, row, group).list();
    const int listed = static_cast<int>(a.listed);
    const int slot = nth * segment_size + Loader::first_slot();
    prefetch_line(list + least<int>(threadIdx.x * ceil_div(most_listed, threads), listed - 1));
    await_inputs();
    const int region = list[least(slot / release_region, listed - 1)];
    request_queries(shared, queries, group_heads);
    const SlotRange visible =
        SlotRange{0, end_of_slots(shared, list, listed, position)}.within(nth);
    request(Loader(a, group, region * release_region + slot % release_region, visible));
    return visible;
  } else {
    const SlotRange slots = window_slots(position, a.window);
    const int segment = slots.first_segment() + nth;
    const Loader loader(a, group, segment * segment_size + Loader::first_slot(),
                        slots.within(segment));
    loader.prefetch_rows(a);
    await_inputs();
    request_queries(shared, queries, group_heads);
    request(loader);
    return slots.within(segment);
  }
}

#endif

/// `partials` is [rows, groups, 16 heads, segments].
template <bool Listed, bool Clustered>
__global__ void __launch_bounds__(threads)
    segment_kernel(const __grid_constant__ Attention a, SpreadLaunch plan, Partial* partials,
                   Bf16* y) {
#ifdef STEP5_HOPPER
  admit_next_kernel();
  Layout& shared = shared_memory<Layout>();
  const int nth = blockIdx.x % plan.segments;
  const int row_and_group = blockIdx.x / plan.segments;
  const Index first_head = Index{row_and_group} * plan.group_heads;
  // A cluster's blocks take turns at the heads.
  Partial* received = shared_memory<ClusterLayout>().received;
  const auto partial_of = [&](int head) {
    if (!Clustered) return partials + (Index{row_and_group} * a_rows + head) * plan.segments + nth;
    return cooperative_groups::this_cluster().map_shared_rank(
        received + head / plan.segments * plan.segments + nth, head % plan.segments);
  };
  Partial* const own[2] = {partial_of(Sums::a_row(0)), partial_of(Sums::a_row(2))};
  if (Clustered) sync_cluster();  // all have started

  const SlotRange visible =
      request_segment<Listed>(a, row_and_group / plan.groups, row_and_group % plan.groups, nth,
                              first_head, plan.group_heads, shared);
  const int merged = warp_id() * plan.segments + nth;
  float gate =
      Clustered ? gate_of(a.gates, first_head + least(merged, plan.group_heads - 1)) : 0.0F;
  const float2 top = find_weights(shared, visible, plan.scale);
  await_requests<0>();
  if (warp_id() == warps - 1) add_up_weights(shared, top, visible.none(), own);
  if (warp_id() < release_head_dim / warp_dims) weigh_values(shared, own);

  if constexpr (Clustered) {
    sync_cluster();
    for (int head = merged; head < plan.group_heads; head += warps * plan.segments) {
      if (head != merged) gate = gate_of(a.gates, first_head + head);
      merge_head<largest_cluster, head_tiles>(received + head - nth, plan.segments, 0, gate,
                                              y + (first_head + head) * release_head_dim);
    }
  }
#endif
}

/// A block is a warp, for one tile of one head.
__global__ void __launch_bounds__(warp_size)
    merge_kernel(const Partial* partials, SpreadLaunch plan, const Bf16* gates, Bf16* y) {
#ifdef STEP5_HOPPER
  const int head = blockIdx.x / head_tiles;
  const Partial* first =
      partials + Index{head / plan.group_heads * a_rows + head % plan.group_heads} * plan.segments;
  if (gates != nullptr) prefetch_line(gates + head);
  begin_kernel();
  merge_head<most_spread_segments, 1>(first, plan.segments, blockIdx.x % head_tiles,
                                      gate_of(gates, head), y + Index{head} * release_head_dim);
#endif
}

}  // namespace

void attend_by_segment(const Queue& queue, const Attention& a, Bf16* y) {
  const SpreadLaunch plan{static_cast<int>(a.segments), static_cast<int>(a.heads.groups),
                          static_cast<int>(a.heads.per_group()), attention_scale(a.heads.dim)};
  const Index blocks = a.rows.count * a.heads.groups * a.segments;
  if (a.regions == nullptr && a.segments <= largest_cluster) {
    return launch(queue, {blocks, threads, sizeof(ClusterLayout), plan.segments},
                  segment_kernel<false, true>, a, plan, nullptr, y);
  }
  const auto partials = queue.scratch<Partial>(blocks * a_rows);
  launch(queue, {blocks, threads, sizeof(Layout)},
         a.regions != nullptr ? segment_kernel<true, false> : segment_kernel<false, false>, a, plan,
         partials.get(), y);
  launch(queue, {a.rows.count * a.heads.count * head_tiles, warp_size}, merge_kernel,
         partials.get(), plan, a.gates, y);
}

}  // namespace step5::cuda::kernels
