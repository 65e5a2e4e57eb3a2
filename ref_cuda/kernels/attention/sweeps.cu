// Attention to the listed regions of many queries, on Hopper.
//
// Gathering each query's keys and values would ask too much of L2. But lists ascend, so a block
// lets the whole history pass through its shared memory once, and each of its warps picks out the
// regions of its own query as they come by. A segment's values cannot be used until all its keys
// have passed, so there are two kernels. The first sweeps the keys, and leaves bf(e) and the
// factors of each merge in device memory. The second sweeps the values, half a head at a time.
#include <algorithm>

#include "ref_cuda/kernels/attention/history_ring.cuh"
#include "ref_cuda/kernels/attention/notes.cuh"

namespace step5::cuda::kernels {
namespace {

constexpr int head_chunks = release_head_dim * sizeof(Bf16) / chunk_bytes;
constexpr int halves = 2;
constexpr int half_chunks = head_chunks / halves;
/// With the one that feeds them, as many warps as can have 128 registers each.
constexpr int most_queries = 15;
constexpr int threads = (most_queries + 1) * warp_size;

using KeyRegion = PackedRegion<head_chunks>;
using ValueRegion = PackedRegion<half_chunks>;

struct KeyLayout {
  HistoryRing<KeyRegion, 8, 8> ring;
  RunningTotals running[most_queries * warp_size];  // for want of registers
};

struct ValueLayout {
  HistoryRing<ValueRegion, 16, 8> ring;
  uint4 notes[most_queries][notes_ahead][warp_size];
};

struct SweepLaunch {
  KeyRegion* keys;      ///< [groups, regions]
  ValueRegion* values;  ///< [groups, halves, regions]
  Note* notes;          ///< [jobs of a launch, queries, most_notes]
  int most_notes;
  int regions;  ///< a whole number of tiles
  int queries;  ///< of one job, which is a block's work
  int group_jobs;
  int first_job;  ///< of this launch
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

/// A warp's part in a job.
struct Task {
  Index row;
  int group;
  Note* notes;
};

/// Calls work(task, sweep) in each warp that has a query. `history_of(group)` is swept.
template <class AnyRing, class HistoryOf, class Work>
__device__ void run_job(const Attention& a, const SweepLaunch& plan, int job_in_launch,
                        AnyRing& ring, HistoryOf history_of, Work work) {
  const int job = plan.first_job + job_in_launch;
  const int group = job / plan.group_jobs;
  const int first_row = job % plan.group_jobs * plan.queries;
  const int queries = least(plan.queries, static_cast<int>(a.rows.count) - first_row);
  const int last_region = static_cast<int>(a.rows.first + first_row + queries - 1) / release_region;
  const unsigned turns = least(last_region, plan.regions - 1) / AnyRing::tile_regions + 1;
  if (threadIdx.x == 0) ring.barriers.init(queries * warp_size);
  __syncthreads();
  begin_kernel();
  const int query = __shfl_sync(all_lanes, warp_id(), 0);
  if (query < queries) {
    const Task task{first_row + query, group,
                    plan.notes + Index{job_in_launch * plan.queries + query} * plan.most_notes};
    Sweep sweep(ring, VisibleKeys(a, task.row, group));
    work(task, sweep);
    sweep.hold(turns, turns);
  } else if (threadIdx.x == threads - warp_size) {
    feed(ring, history_of(group), turns);
  }
}

/// What ldmatrix would give this lane of eight chunks, from device memory.
__device__ std::uint32_t lane_word(const uint4 (&chunks)[release_region]) {
  return reinterpret_cast<const std::uint32_t*>(chunks)[lane_id()];
}

using QueryHeads = Fragment[release_head_dim / dot16_width];

/// Rows past the group's heads repeat its last.
__device__ void load_queries(const Attention& a, Index first_head, int group_heads, QueryHeads& q) {
#pragma unroll
  for (int head = 0; head < 2; ++head) {
    const auto* pairs = reinterpret_cast<const std::uint32_t*>(
        a.queries.row(first_head + least(Sums::a_row(2 * head), group_heads - 1)));
#pragma unroll
    for (int chunk = 0; chunk < head_chunks; ++chunk) {
      q[chunk / 2].words[chunk % 2 * 2 + head] = pairs[chunk * 4 + lane_id() % 4];
    }
  }
}

template <class AnySweep>
__device__ void multiply_keys(AnySweep& sweep, const KeyRegion* history, const QueryHeads& q,
                              int step, Sums& first, Sums& second) {
  const unsigned regions[2] = {sweep.region(step, 0), sweep.region(step, 1)};
  first = second = {};
  if (sweep.routine(step) || sweep.reach(step)) [[likely]] {
    const unsigned addresses[2] = {sweep.address(regions[0]) + lane_id() * chunk_bytes,
                                   sweep.address(regions[1]) + lane_id() * chunk_bytes};
#pragma unroll
    for (int slice = 0; slice < head_chunks / 4; ++slice) {
      const int offset = slice * warp_size * chunk_bytes;
      const Fragment k[2] = {load_fragment(addresses[0] + offset),
                             load_fragment(addresses[1] + offset)};
#pragma unroll
      for (int which = 0; which < 2; ++which) {
        TensorCores::mma(first, q[2 * slice + which], k[0], which);
        TensorCores::mma(second, q[2 * slice + which], k[1], which);
      }
    }
    return;
  }
#pragma unroll
  for (int chunk = 0; chunk < head_chunks; chunk += 2) {
    const Fragment k = {
        lane_word(history[regions[0]][chunk]), lane_word(history[regions[0]][chunk + 1]),
        lane_word(history[regions[1]][chunk]), lane_word(history[regions[1]][chunk + 1])};
    TensorCores::mma(first, q[chunk / 2], k, 0);
    TensorCores::mma(second, q[chunk / 2], k, 1);
  }
}

/// `visible` counts the slots from the step's first on.
template <class AnySweep>
__device__ void weigh_values(AnySweep& sweep, const ValueRegion* history, const Fragment& weights,
                             int step, int visible, Sums (&sums)[half_chunks]) {
  const int square = lane_id() / release_region;
  const unsigned address = sweep.address(sweep.region(step, square % 2)) +
                           (square / 2 * release_region + lane_id() % release_region) * chunk_bytes;
  if (sweep.routine(step) || (visible >= dot16_width && sweep.reach(step))) [[likely]] {
#pragma unroll
    for (int chunk = 0; chunk < half_chunks; chunk += 2) {
      const Fragment v = load_transposed_fragment(address + chunk * release_region * chunk_bytes);
      TensorCores::mma(sums[chunk], weights, v, 0);
      TensorCores::mma(sums[chunk + 1], weights, v, 1);
    }
    return;
  }
  if (visible <= 0) return;
  const unsigned regions[2] = {sweep.region(step, 0), sweep.region(step, 1)};
  // Tokens after the query are cleared, as 0 × NaN is NaN.
  const auto word = [&](const uint4(&chunks)[release_region], int first_slot) {
    std::uint32_t pair = first_slot + lane_id() / 4 < visible ? lane_word(chunks) : 0;
    asm("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
    return pair;
  };
#pragma unroll
  for (int chunk = 0; chunk < half_chunks; ++chunk) {
    const Fragment v = {word(history[regions[0]][chunk], 0),
                        word(history[regions[1]][chunk], release_region)};
    TensorCores::mma(sums[chunk], weights, v, 0);
  }
}

#endif

__global__ void __launch_bounds__(threads, 1)
    sweep_keys_kernel(const __grid_constant__ Attention a,
                      const __grid_constant__ SweepLaunch plan) {
#ifdef STEP5_HOPPER
  KeyLayout& shared = shared_memory<KeyLayout>();
  const auto history_of = [&](int group) { return plan.keys + Index{group} * plan.regions; };
  run_job(a, plan, blockIdx.x, shared.ring, history_of, [&](const Task& task, auto& sweep) {
    QueryHeads q;
    load_queries(a, first_head_of(a, task.row, task.group, plan.group_heads), plan.group_heads, q);
    const auto write = [&](int note, const auto& chunk) {
      __stcs(&task.notes[note][lane_id()], same_bits<uint4>(chunk));
    };
    RunningTotals& running = shared.running[threadIdx.x] = {};
    int segment = 0;
    for (; segment * segment_size < sweep.slots(); ++segment) {
      SlotSums dots;
      sweep.begin(segment);
#pragma unroll
      for (int step = 0; step < segment_steps; ++step) {
        multiply_keys(sweep, history_of(task.group), q, step, dots[2 * step], dots[2 * step + 1]);
      }
      sweep.look_up(segment + 1);
      const SegmentSoftmax softmax(dots, {0, sweep.slots() - segment * segment_size}, plan.scale);
#pragma unroll
      for (int step = 0; step < segment_steps; ++step) {
        write(segment * segment_notes + step, softmax.weights[step]);
      }
      write(segment * segment_notes + segment_steps, running.add(softmax));
    }
    write(segment * segment_notes, running);
  });
#endif
}

__global__ void __launch_bounds__(threads, 1)
    sweep_values_kernel(const __grid_constant__ Attention a,
                        const __grid_constant__ SweepLaunch plan, Bf16* y) {
#ifdef STEP5_HOPPER
  ValueLayout& shared = shared_memory<ValueLayout>();
  const int half = blockIdx.x % halves;
  const auto history_of = [&](int group) {
    return plan.values + Index{group * halves + half} * plan.regions;
  };
  run_job(
      a, plan, blockIdx.x / halves, shared.ring, history_of, [&](const Task& task, auto& sweep) {
        const int segments = SlotRange{0, sweep.slots()}.end_segment();
        NoteReader notes(shared.notes[warp_id()], task.notes, segments * segment_notes + 1);
        Sums weighted[half_chunks] = {};
        for (int segment = 0; segment < segments; ++segment) {
          Sums sums[half_chunks] = {};
          sweep.begin(segment);
#pragma unroll
          for (int step = 0; step < segment_steps; ++step) {
            weigh_values(sweep, history_of(task.group), notes.take<Fragment>(step), step,
                         sweep.slots() - segment * segment_size - step * dot16_width, sums);
          }
          sweep.look_up(segment + 1);
          notes.take<Factors>(segment_steps).merge(weighted, sums);
        }
        const HeadWriter writer(a.gates, first_head_of(a, task.row, task.group, plan.group_heads),
                                plan.group_heads, y);
        writer.write<half_chunks>([&](int b) { return weighted[b]; },
                                  notes.take<RunningTotals>(0).total,
                                  half * release_head_dim / halves);
      });
#endif
}

}  // namespace

void attend_in_sweeps(const Queue& queue, const Attention& a, Bf16* y) {
  // Blocks take about equally long, so the queries are spread until the last wave is full.
  constexpr Index fewest_queries = 12;
  const Index groups = a.heads.groups;
  const Index waves =
      ceil_div(ceil_div(a.rows.count, most_queries) * groups, queue.multiprocessors);
  const Index queries =
      std::max(ceil_div(a.rows.count, waves * queue.multiprocessors / groups), fewest_queries);
  const Index group_jobs = ceil_div(a.rows.count, queries);
  const Index jobs = groups * group_jobs;
  // A launch has two waves, whose notes take 0.6 GB for the release. Far longer lists get less.
  constexpr Index most_note_bytes = Index{1} << 30;
  const Index most_notes = a.segments * segment_notes + 1;
  const Index jobs_at_once =
      std::min({jobs, 2 * queue.multiprocessors,
                ceil_div(most_note_bytes, queries * most_notes * sizeof(Note))});

  constexpr Index tile_regions = decltype(ValueLayout::ring)::tile_regions;
  static_assert(tile_regions % decltype(KeyLayout::ring)::tile_regions == 0);
  const Index regions = ceil_div(a.key_count, tile_regions * release_region) * tile_regions;
  const Index scratch_bytes = 2 * groups * regions * sizeof(KeyRegion) +
                              jobs_at_once * queries * most_notes * warp_size * chunk_bytes;
  if (scratch_bytes > queue.room()) return attend_generally(queue, a, y);
  const auto keys = queue.scratch<uint4>(groups * regions * sizeof(KeyRegion) / chunk_bytes);
  const auto values = queue.scratch<uint4>(groups * regions * sizeof(KeyRegion) / chunk_bytes);
  const auto notes = queue.scratch<uint4>(jobs_at_once * queries * most_notes * warp_size);
  SweepLaunch plan{.keys = reinterpret_cast<KeyRegion*>(keys.get()),
                   .values = reinterpret_cast<ValueRegion*>(values.get()),
                   .notes = reinterpret_cast<Note*>(notes.get()),
                   .most_notes = static_cast<int>(most_notes),
                   .regions = static_cast<int>(regions),
                   .queries = static_cast<int>(queries),
                   .group_jobs = static_cast<int>(group_jobs),
                   .group_heads = static_cast<int>(a.heads.per_group()),
                   .scale = attention_scale(a.heads.dim)};
  launch(queue, warp_for_each(groups * regions), pack_kernel, a, plan);
  for (; plan.first_job < jobs; plan.first_job += jobs_at_once) {
    const Index count = least(jobs_at_once, jobs - plan.first_job);
    launch(queue, {count, threads, sizeof(KeyLayout)}, sweep_keys_kernel, a, plan);
    launch(queue, {count * halves, threads, sizeof(ValueLayout)}, sweep_values_kernel, a, plan, y);
  }
}

}  // namespace step5::cuda::kernels
