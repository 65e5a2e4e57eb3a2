// Region scores on Hopper, for the release's four heads of 256 in a group. A block keeps some
// lists' queries in shared memory, and streams a span of the summaries past them. Its two
// warpgroups take the steps in turn: one folds its sums while the other has the tensor cores.
#include <algorithm>

#include "ref_cuda/kernels/indexer/paths.hpp"
#include "ref_cuda/kernels/wgmma.cuh"

namespace step5::cuda::kernels {
namespace {

constexpr int list_heads = 4;
constexpr int width = 256;
constexpr int step_regions = warpgroup_rows;
constexpr int warpgroups = 2;
constexpr int threads = warpgroups * warpgroup_threads;

/// The lists of one block: a query's in a decode step, or as many as one instruction takes.
constexpr int few_lists = 4;
constexpr int many_lists = 64;

#ifdef STEP5_HOPPER

constexpr int row_boxes = width * sizeof(Bf16) / box_row_bytes;
constexpr int stages = 3;

template <int BlockLists>
struct Shared {
  using Stage = Tile<step_regions, box_row_bytes>[row_boxes];

  Stage summaries[stages];
  Tile<BlockLists * list_heads, box_row_bytes> queries[row_boxes];
  float4 weights[BlockLists];
  int candidates[BlockLists];
  /// Each is awaited by one warpgroup only, which therefore sees every phase of it.
  Barrier arrived[stages * warpgroups];
};

/// fp8() of two BF16 values.
__device__ std::uint32_t rounded_pair(std::uint32_t pair) {
  asm("{ .reg .b16 codes, low, high; .reg .b32 halves; .reg .f32 a, b; "
      "cvt.rn.satfinite.e4m3x2.f32 codes, %2, %1; cvt.rn.f16x2.e4m3x2 halves, codes; "
      "mov.b32 {low, high}, halves; cvt.f32.f16 a, low; cvt.f32.f16 b, high; "
      "cvt.rn.bf16x2.f32 %0, b, a; }"
      : "=r"(pair)
      : "f"(float_from(pair << 16)), "f"(float_from(pair & 0xFFFF0000)));
  return pair;
}

/// Four lists share 16 rows, so that each lane of a quad gets all the sums of one list.
__device__ int row_of(int list, int head) {
  return list / 4 * 16 + head / 2 * b_rows + list % 4 * 2 + head % 2;
}

/// Zeros stand in for the lists after the last.
template <int BlockLists>
__device__ void load_queries(Shared<BlockLists>& shared, const Scoring& scoring, Index first_list,
                             int lists) {
  const int list = threadIdx.x;
  float4 weights{};
  if (list < lists) {
    const float* own = scoring.head_weights + (first_list + list) * list_heads;
    weights = {own[0], own[1], own[2], own[3]};
  }

  constexpr int warps = threads / warp_size;
  constexpr int batch = least(BlockLists * list_heads / warps, 16);
  for (int first = warp_id(); first < BlockLists * list_heads; first += batch * warps) {
    uint4 chunks[batch] = {};
#pragma unroll
    for (int i = 0; i < batch; ++i) {
      const int head = first + i * warps;
      const std::byte* row = scoring.queries.row(first_list * list_heads + head);
      if (head < lists * list_heads) chunks[i] = reinterpret_cast<const uint4*>(row)[lane_id()];
    }
#pragma unroll
    for (int i = 0; i < batch; ++i) {
      const int head = first + i * warps;
      const int row = row_of(head / list_heads, head % list_heads);
      *shared.queries[lane_id() / 8].chunk(row, lane_id() % 8) = {
          rounded_pair(chunks[i].x), rounded_pair(chunks[i].y), rounded_pair(chunks[i].z),
          rounded_pair(chunks[i].w)};
    }
  }

  if (list < BlockLists) {
    shared.weights[list] = weights;
    shared.candidates[list] = list < lists ? scoring.own_region(first_list + list) : 0;
  }
  publish_shared();
}

template <int BlockLists>
__device__ void multiply(Sums (&sums)[BlockLists / 2], const Shared<BlockLists>& shared, int step) {
  begin_products(sums);
#pragma unroll
  for (int box = 0; box < row_boxes; ++box) {
    const SharedRows summaries(&shared.summaries[step % stages][box]);
    const SharedRows queries(&shared.queries[box]);
#pragma unroll
    for (int k = 0; k < box_steps; ++k) {
      wgmma(sums, summaries.step(k), queries.step(k), box + k > 0);
    }
  }
  commit_products();
  await_products<0>(sums);
}

/// Writes a step's scores, and returns the first list that has one that is not finite, if any has.
template <int BlockLists>
__device__ int fold(const Sums (&sums)[BlockLists / 2], const Shared<BlockLists>& shared,
                    int first_region, int regions, int lists, Lists<float> y) {
  const int region = first_region + warp_id() % warpgroup_warps * a_rows + Sums::a_row(0);
  int failed = BlockLists;
#pragma unroll
  for (int quad = 0; quad < BlockLists / 4; ++quad) {
    const int list = 4 * quad + lane_id() % 4;
    const float4 weights = shared.weights[list];
    const int candidates = shared.candidates[list];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float* first = sums[2 * quad].values + 2 * half;
      const float* second = sums[2 * quad + 1].values + 2 * half;
      float score = add_head_score(0.0F, first[0], weights.x);
      score = add_head_score(score, first[1], weights.y);
      score = add_head_score(score, second[0], weights.z);
      score = add_head_score(score, second[1], weights.w);
      const int id = region + 8 * half;
      if (id >= candidates) score = 0.0F;
      if (!is_finite(score)) failed = least(failed, list);
      if (list < lists && id < regions) y[list][id] = score;
    }
  }
  return failed;
}

#endif

/// Blocks that run together share a span, so its summaries come from memory once.
template <int BlockLists>
__global__ void __launch_bounds__(threads, 1)
    span_kernel(const __grid_constant__ CUtensorMap summaries, Scoring scoring, int list_blocks,
                int span, Alarm alarm, Lists<float> y) {
#ifdef STEP5_HOPPER
  admit_next_kernel();
  auto& shared = shared_memory<Shared<BlockLists>>();
  if (threadIdx.x == 0) {
    prefetch_map(summaries);
    for (Barrier& barrier : shared.arrived) barrier.init(1);
    publish_barriers();
  }
  const int first_list = blockIdx.x % list_blocks * BlockLists;
  const int lists = static_cast<int>(least<Index>(BlockLists, scoring.lists() - first_list));
  const int first = blockIdx.x / list_blocks * span;
  const int end = least(first + span, static_cast<int>(scoring.regions));
  y.data = y[first_list];
  await_inputs();

  const int needed = least(end, scoring.own_region(first_list + lists - 1)) - first;
  const int steps = (max(needed, 0) + step_regions - 1) / step_regions;
  const auto fetch = [&](int step) {
    if (step >= steps) return;
    Barrier& arrived = shared.arrived[step % (stages * warpgroups)];
    arrived.arrive_expecting(sizeof shared.summaries[0]);
    for (int box = 0; box < row_boxes; ++box) {
      copy_box_async(&shared.summaries[step % stages][box], summaries,
                     box * box_row_bytes / sizeof(Bf16), first + step * step_regions, 0, arrived);
    }
  };
  if (threadIdx.x == 0) {
    for (int step = 0; step < stages; ++step) fetch(step);
  }
  if (steps > 0) load_queries(shared, scoring, first_list, lists);
  __syncthreads();

  const int warpgroup = warpgroup_id();
  int failed = BlockLists;
  for (int step = warpgroup; step < steps; step += warpgroups) {
    shared.arrived[step % (stages * warpgroups)].wait(step / (stages * warpgroups) % 2);
    Sums sums[BlockLists / 2];
    multiply(sums, shared, step);
    sync_warpgroup(warpgroup);
    if (threadIdx.x % warpgroup_threads == 0) fetch(step + stages);
    failed = least(failed, fold(sums, shared, first + step * step_regions, end, lists, y));
  }
  if (failed < BlockLists) {
    require_finite(canonical_nan(), scoring.position(first_list + failed), alarm);
  }

  for (int list = warp_id(); list < lists; list += threads / warp_size) {
    for (int id = first + steps * step_regions + lane_id(); id < end; id += warp_size) {
      y[list][id] = 0.0F;
    }
  }
#endif
}

/// The steps in a span, such that the last wave of blocks ends soonest.
Index steps_in_span(Index steps, Index list_blocks, Index multiprocessors) {
  constexpr Index start_up = 3;  // loading the queries takes about as long as these many steps
  const auto duration = [&](Index span) {
    return ceil_div(list_blocks * ceil_div(steps, span), multiprocessors) * (start_up + span);
  };
  Index best = steps;
  for (Index waves = 1; waves <= 4; ++waves) {
    const Index span = ceil_div(steps, std::max<Index>(waves * multiprocessors / list_blocks, 1));
    if (duration(span) < duration(best)) best = span;
  }
  return best;
}

template <int BlockLists>
void score_spans(const Queue& queue, const Scoring& scoring, Alarm alarm, Lists<float> y) {
#ifdef STEP5_HOPPER
  constexpr std::size_t shared_bytes = sizeof(Shared<BlockLists>);
#else
  constexpr std::size_t shared_bytes = 0;
#endif
  const Index list_blocks = ceil_div(scoring.lists(), BlockLists);
  const Index span = step_regions * steps_in_span(ceil_div(scoring.regions, step_regions),
                                                  list_blocks, queue.multiprocessors);
  launch(queue, {list_blocks * ceil_div(scoring.regions, span), threads, shared_bytes},
         span_kernel<BlockLists>, box_map(scoring.summaries, scoring.regions, step_regions),
         scoring, static_cast<int>(list_blocks), static_cast<int>(span), alarm, y);
}

}  // namespace

bool hopper_scores_fit(const Queue& queue, const Heads& heads) {
  return queue.hopper && heads.per_group() == list_heads && heads.dim == width;
}

void hopper_scores(const Queue& queue, const Scoring& scoring, Alarm alarm, Lists<float> y) {
  const bool few = scoring.lists() <= few_lists;
  (few ? score_spans<few_lists> : score_spans<many_lists>)(queue, scoring, alarm, y);
}

}  // namespace step5::cuda::kernels
