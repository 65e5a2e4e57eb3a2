// Attention to the listed regions of many queries, on Hopper.
//
// Gathering each query's keys and values would ask too much of L2. But lists ascend, so a block
// lets the whole history pass through its shared memory once, and each of its warps picks out the
// regions of its own query as they come by. A segment's values cannot be used until all its keys
// have passed, so there are two kernels. The first sweeps the keys, and leaves bf(e) and the
// factors of each merge in device memory. The second sweeps the values, half a head at a time.
#include <algorithm>

#include "ref_cuda/kernels/attention/key_sweep.cuh"
#include "ref_cuda/kernels/attention/value_sweep.cuh"
#include "ref_cuda/kernels/wgmma.cuh"

namespace step5::cuda::kernels {
namespace {

/// A block has a warp for each query, and its last warp feeds them. A query's share of the values
/// fits in 128 registers. For the keys the last warpgroup gives most of its own to the others.
constexpr int threads = 4 * warpgroup_threads;
constexpr int key_queries = 3 * warpgroup_warps;
constexpr int most_value_queries = threads / warp_size - 1;

struct KeyLayout {
  HistoryRing<KeyRegion, 18, 4> ring;
  RunningTotals running[key_queries * warp_size];  // for want of registers
};

struct ValueLayout {
  HistoryRing<ValueRegion, 16, 8> ring;
  uint4 notes[most_value_queries][notes_ahead][warp_size];
};

/// A launch of each kernel takes some consecutive rows, in all groups.
struct SweepLaunch {
  KeyRegion* keys;      ///< [groups, regions]
  ValueRegion* values;  ///< [groups, halves, regions]
  Note* notes;          ///< [groups, rows, most_notes]
  int most_notes;
  int regions;  ///< a whole number of tiles
  int first_row;
  int rows;
  int queries;  ///< of one block
  int group_heads;
  float scale;
};

/// A warp copies one region of one group.
__global__ void pack_kernel(const __grid_constant__ Attention a, SweepLaunch plan) {
  begin_kernel();
  const Index group = warp_item() / plan.regions;
  const Index region = warp_item() % plan.regions;
  const int token = lane_id() % release_region;
  const Index position = region * release_region + token;
  const auto read = [&](Operand rows, int chunk) {
    const auto* row = reinterpret_cast<const uint4*>(rows.row(position * a.heads.groups + group));
    return position < a.key_count ? row[chunk] : uint4{};
  };
  for (int chunk = lane_id() / release_region; chunk < head_chunks;
       chunk += warp_size / release_region) {
    const uint4 key = read(a.keys, chunk);
    const uint4 value = read(a.values, chunk);
    const Index half = group * halves + chunk / half_chunks;
    plan.keys[warp_item()][chunk][token] = key;
    plan.values[half * plan.regions + region][chunk % half_chunks][token] = value;
  }
}

#ifdef STEP5_HOPPER

/// A warp's part in a sweep.
struct Task {
  Index row;
  int group;
  Note* notes;
};

/// A block's queries, which are of the group blockIdx.y.
template <class AnyRing>
class SweepBlock {
 public:
  /// By all threads.
  __device__ SweepBlock(const Attention& a, const SweepLaunch& plan, int number, AnyRing& ring)
      : a_(a),
        plan_(plan),
        ring_(ring),
        first_(number * plan.queries),
        queries_(least(plan.queries, plan.rows - first_)) {
    const int last = static_cast<int>(a.rows.first) + plan.first_row + first_ + queries_ - 1;
    turns_ = least(last / release_region, plan.regions - 1) / AnyRing::tile_regions + 1;
    if (threadIdx.x == 0) ring.barriers.init(queries_ * warp_size);
    __syncthreads();
    begin_kernel();
  }

  __device__ void feed_from(const typename AnyRing::Packed* history) const {
    if (threadIdx.x == threads - warp_size) feed(ring_, history, turns_);
  }

  /// Calls work(task, sweep) if this warp has a query.
  template <class Work>
  __device__ void run(Work work) const {
    const int query = __shfl_sync(all_lanes, warp_id(), 0);
    if (query >= queries_) return;
    const int group = blockIdx.y;
    const Task task{plan_.first_row + first_ + query, group,
                    plan_.notes + Index{group * plan_.rows + first_ + query} * plan_.most_notes};
    Sweep sweep(ring_, VisibleKeys(a_, task.row, group));
    work(task, sweep);
    sweep.finish(turns_);
  }

 private:
  const Attention& a_;
  const SweepLaunch& plan_;
  AnyRing& ring_;
  int first_;
  int queries_;
  unsigned turns_;
};

#endif

__global__ void __launch_bounds__(threads, 1)
    sweep_keys_kernel(const __grid_constant__ Attention a,
                      const __grid_constant__ SweepLaunch plan) {
#ifdef STEP5_HOPPER
  KeyLayout& shared = shared_memory<KeyLayout>();
  const KeyRegion* history = plan.keys + Index{blockIdx.y} * plan.regions;
  const SweepBlock block(a, plan, blockIdx.x, shared.ring);
  if (warpgroup_id() * warpgroup_warps == key_queries) {
    release_registers<32>();
    block.feed_from(history);
  } else {
    claim_registers<160>();
    block.run([&](const Task& task, auto& sweep) {
      QueryHeads q;
      load_queries(a, first_head_of(a, task.row, task.group, plan.group_heads), plan.group_heads,
                   q);
      note_keys(sweep, history, q, plan.scale, shared.running[threadIdx.x] = {}, task.notes);
    });
  }
#endif
}

__global__ void __launch_bounds__(threads, 1)
    sweep_values_kernel(const __grid_constant__ Attention a,
                        const __grid_constant__ SweepLaunch plan, Bf16* y) {
#ifdef STEP5_HOPPER
  ValueLayout& shared = shared_memory<ValueLayout>();
  const int half = blockIdx.x % halves;
  const ValueRegion* history = plan.values + Index{blockIdx.y * halves + half} * plan.regions;
  const SweepBlock block(a, plan, blockIdx.x / halves, shared.ring);
  if (__shfl_sync(all_lanes, warp_id(), 0) == most_value_queries) return block.feed_from(history);
  block.run([&](const Task& task, auto& sweep) {
    const int segments = SlotRange{0, sweep.slots()}.end_segment();
    NoteReader notes(shared.notes[warp_id()], task.notes, segments * segment_notes + 1);
    Sums weighted[half_chunks] = {};
    for (int segment = 0; segment < segments; ++segment) {
      Sums sums[half_chunks] = {};
      sweep.begin(segment);
#pragma unroll
      for (int step = 0; step < segment_steps; ++step) {
        if (step == 2) sweep.look_up(segment + 1);  // early enough to arrive in time
        weigh_values(sweep, history, notes.take<Fragment>(step), step, sums);
      }
      notes.take<Factors>(segment_steps).merge(weighted, sums);
    }
    const HeadWriter writer(a.gates, first_head_of(a, task.row, task.group, plan.group_heads),
                            plan.group_heads, y);
    writer.write<half_chunks>([&](int b) { return weighted[b]; },
                              notes.take<RunningTotals>(0).total, half * release_head_dim / halves);
  });
#endif
}

/// Three waves of the keys' blocks, whose notes take 0.7 GB for the release. Far longer lists and
/// tight budgets get less. Zero if there is no room for one wave.
Index launch_rows(const Queue& queue, const Attention& a, Index row_note_bytes, Index room) {
  constexpr Index most_note_bytes = Index{1} << 30;
  const Index wave_rows = std::max<Index>(queue.multiprocessors / a.heads.groups, 1) * key_queries;
  for (Index waves = 3; waves > 0; --waves) {
    const Index rows =
        std::min({a.rows.count, waves * wave_rows, ceil_div(most_note_bytes, row_note_bytes)});
    if (rows * row_note_bytes <= room) return rows;
  }
  return 0;
}

/// Blocks take about equally long, so the queries are spread until the last wave is full.
int value_queries(const Queue& queue, Index rows, Index groups) {
  const Index row_blocks = groups * halves;
  const Index waves =
      ceil_div(ceil_div(rows, most_value_queries) * row_blocks, queue.multiprocessors);
  return std::max<Index>(ceil_div(rows, waves * queue.multiprocessors / row_blocks), key_queries);
}

}  // namespace

void attend_in_sweeps(const Queue& queue, const Attention& a, Bf16* y) {
  const Index groups = a.heads.groups;
  constexpr Index tile_regions =
      decltype(KeyLayout::ring)::tile_regions * decltype(ValueLayout::ring)::tile_regions;
  const Index regions = ceil_div(a.key_count, tile_regions * release_region) * tile_regions;
  const Index packed_bytes = groups * regions * sizeof(KeyRegion);
  const Index most_notes = a.segments * segment_notes + 1;
  const Index row_bytes = groups * most_notes * sizeof(Note);
  const Index rows_at_once = launch_rows(queue, a, row_bytes, queue.room() - 2 * packed_bytes);
  if (rows_at_once == 0) return attend_generally(queue, a, y);
  const auto keys = queue.scratch<std::byte>(packed_bytes);
  const auto values = queue.scratch<std::byte>(packed_bytes);
  const auto notes = queue.scratch<std::byte>(rows_at_once * row_bytes);
  SweepLaunch plan{.keys = reinterpret_cast<KeyRegion*>(keys.get()),
                   .values = reinterpret_cast<ValueRegion*>(values.get()),
                   .notes = reinterpret_cast<Note*>(notes.get()),
                   .most_notes = static_cast<int>(most_notes),
                   .regions = static_cast<int>(regions),
                   .group_heads = static_cast<int>(a.heads.per_group()),
                   .scale = attention_scale(a.heads.dim)};
  launch(queue, warp_for_each(groups * regions), pack_kernel, a, plan);
  const auto grid = [&](int copies, std::size_t bytes) {
    return Grid{ceil_div(plan.rows, plan.queries) * copies, threads, bytes, 1,
                static_cast<int>(groups)};
  };
  for (; plan.first_row < a.rows.count; plan.first_row += rows_at_once) {
    plan.rows = least(rows_at_once, a.rows.count - plan.first_row);
    plan.queries = key_queries;
    launch(queue, grid(1, sizeof(KeyLayout)), sweep_keys_kernel, a, plan);
    plan.queries = value_queries(queue, plan.rows, groups);
    launch(queue, grid(halves, sizeof(ValueLayout)), sweep_values_kernel, a, plan, y);
  }
}

}  // namespace step5::cuda::kernels
