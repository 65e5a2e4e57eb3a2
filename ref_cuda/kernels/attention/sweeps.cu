// Attention to the listed regions of many queries, on Hopper.
//
// Gathering each query's keys and values would ask too much of L2. But lists ascend, so a block
// lets the whole history pass through its shared memory once, and each of its warps picks out the
// regions of its own query as they come by. A segment's values cannot be used until all its keys
// have passed, so there are two kernels. The first sweeps the keys, and leaves bf(e) and the
// factors of each merge in device memory. The second sweeps the values, half a head at a time.
#include "ref_cuda/kernels/attention/result.cuh"
#include "ref_cuda/kernels/attention/ring.cuh"
#include "ref_cuda/kernels/attention/sight.cuh"

namespace step5::cuda::kernels {
namespace {

constexpr int region_size = 1 << swept_region_bits;
static_assert(region_size == b_rows);
constexpr int head_chunks = release_head_dim * sizeof(Bf16) / chunk_bytes;
constexpr int halves = 2;
/// With the one that fetches, as many warps as can have 128 registers each.
constexpr int most_queries = 15;
constexpr int threads = (most_queries + 1) * warp_size;
/// What passes in one turn.
constexpr int tile_regions = 8;
constexpr int tile_tokens = tile_regions * region_size;

/// Some chunks of a region's tokens, in the order in which ldmatrix takes them.
template <int Chunks>
using PackedRegion = uint4[Chunks][region_size];
using KeyRegion = PackedRegion<head_chunks>;
using ValueRegion = PackedRegion<head_chunks / halves>;

struct Plan {
  uint4* keys;    ///< [groups, tiles, tile_regions] of KeyRegion
  uint4* values;  ///< [groups, halves, tiles, tile_regions] of ValueRegion
  /// What the first kernel leaves for each warp of the second, a chunk for each lane in each note:
  /// for each segment the As of its steps and then its Factors, and at last the heads' Σe.
  uint4* notes;
  int most_notes;
  int tiles;
  int queries;  ///< of one job, which is a block's work
  int group_jobs;
  int first_job;  ///< of this launch
  int group_heads;
  float scale;
};

/// A warp copies one region of one group.
__global__ void pack_kernel(const __grid_constant__ Attention a, Plan plan) {
  begin_kernel();
  const Index regions = Index{plan.tiles} * tile_regions;
  const Index group = warp_item() / regions;
  const Index region = warp_item() % regions;
  const Index token = region * region_size + lane_id() % region_size;
  const auto read = [&](Operand rows, int chunk) {
    const auto* row = reinterpret_cast<const uint4*>(rows.row(token * a.heads.groups + group));
    return token < a.key_count ? row[chunk] : uint4{};
  };
#pragma unroll
  for (int first = 0; first < head_chunks; first += warp_size / region_size) {
    const int chunk = first + lane_id() / region_size;
    constexpr int half_chunks = head_chunks / halves;
    const Index half = (group * halves + first / half_chunks) * regions + region;
    const uint4 key = read(a.keys, chunk);
    const uint4 value = read(a.values, chunk);
    plan.keys[(warp_item() * head_chunks + first) * region_size + lane_id()] = key;
    plan.values[(half * half_chunks + first % half_chunks) * region_size + lane_id()] = value;
  }
}

#ifdef STEP5_HOPPER

__device__ inline Fragment load_matrices(unsigned address) {
  Fragment f;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(f.words[0]), "=r"(f.words[1]), "=r"(f.words[2]), "=r"(f.words[3])
               : "r"(address)
               : "memory");
  return f;
}
__device__ inline Fragment load_transposed_matrices(unsigned address) {
  Fragment f;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(f.words[0]), "=r"(f.words[1]), "=r"(f.words[2]), "=r"(f.words[3])
               : "r"(address)
               : "memory");
  return f;
}

constexpr int segment_regions = segment_size / region_size;

template <class Region, int Stages>
struct Passage {
  Region tiles[Stages][tile_regions];
  Turnstile<Stages> turnstile;
  int turns[most_queries];  ///< that each query needs at most
};

/// One warp's way through its query's list. A list that does not ascend takes further laps.
template <class AnyPassage>
class Sweep {
 public:
  /// All threads make this call.
  __device__ Sweep(const Attention& a, const Plan& plan, int job, AnyPassage& passage)
      : plan_(plan), passage_(passage) {
    const int first_row = job % plan.group_jobs * plan.queries;
    const int queries = least(plan.queries, static_cast<int>(a.rows.count) - first_row);
    const int query = __shfl_sync(all_lanes, warp_id(), 0);
    if (threadIdx.x == 0) passage.turnstile.init(queries);
    begin_kernel();
    group = job / plan.group_jobs;
    row = query < queries ? first_row + query : -1;
    int turns = 0;
    if (row >= 0) {
      const Sight sight(a, row, group);
      list_ = sight.list();
      slots = __shfl_sync(all_lanes, sight.slots().end, 0);
      const int last_tile = static_cast<int>(a.rows.first + row) / tile_tokens;
      turns = descents() * plan.tiles + least(last_tile + 1, plan.tiles);
      look_up(0);
    }
    if (query < most_queries && lane_id() == 0) passage.turns[query] = turns;
    __syncthreads();
    if (row >= 0) passage.turnstile.await(0);
  }

  /// By the last warp, in place of a query.
  __device__ void fetch(const uint4* packed) {
    constexpr int bytes = sizeof passage_.tiles[0];
    const unsigned turns = block_turns();
    if (lane_id() > 0) return;
    for (unsigned turn = 0, tile = 0; turn < turns; ++turn) {
      copy_bytes_async(passage_.tiles[passage_.turnstile.stage(turn)],
                       packed + Index{tile} * (bytes / chunk_bytes), bytes,
                       passage_.turnstile.claim(turn, bytes));
      tile = tile + 1 == plan_.tiles ? 0 : tile + 1;
    }
  }

  /// Starts to read a segment's part of the list.
  __device__ void look_up(int segment) {
    const int place = segment * segment_regions + lane_id() % segment_regions;
    listed_ = place * region_size < slots ? list_[place] : 0;
  }

  /// Waits for that segment's region at `place`, and gives the address of this lane's first chunk.
  __device__ unsigned reach(int place) {
    const unsigned region = __shfl_sync(all_lanes, listed_, place);
    if (lap_ + region / tile_regions < turn_) lap_ += plan_.tiles;
    pass_until(lap_ + region / tile_regions);
    return shared_address(passage_.tiles[passage_.turnstile.stage(turn_)][region % tile_regions]) +
           lane_id() * chunk_bytes;
  }

  /// Lets the rest go by, for the other queries.
  __device__ void finish() { pass_until(block_turns() - 1); }

  int group;
  int row;  ///< −1 if the warp has no query
  int slots = 0;

 private:
  __device__ int descents() const {
    int count = 0;
#pragma unroll 4
    for (int i = lane_id() + 1; i * region_size < slots; i += warp_size) {
      count += list_[i] < list_[i - 1] ? 1 : 0;
    }
    return __reduce_add_sync(all_lanes, count);
  }

  __device__ unsigned block_turns() const {
    return __reduce_max_sync(all_lanes, passage_.turns[lane_id() % most_queries]);
  }

  __device__ void pass_until(unsigned turn) {
#pragma unroll 1
    while (turn_ < turn) {
      passage_.turnstile.release(turn_);
      passage_.turnstile.await(++turn_);
    }
  }

  const Plan& plan_;
  AnyPassage& passage_;
  const int* list_ = nullptr;
  int listed_ = 0;
  unsigned lap_ = 0;  ///< the turn at which this lap began
  unsigned turn_ = 0;
};

/// This lane's chunk of the warp's first note.
__device__ uint4* first_note(const Plan& plan, int job_in_launch) {
  return plan.notes +
         (Index{job_in_launch} * plan.queries + warp_id()) * plan.most_notes * warp_size +
         lane_id();
}

template <class To, class From>
__device__ To same_bits(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

using KeyPassage = Passage<KeyRegion, 72 / tile_regions>;

/// Rows past the group's heads repeat its last.
__device__ void load_queries(const Attention& a, Index first_head, int group_heads,
                             Fragment (&q)[release_head_dim / dot16_width]) {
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

struct ValueLayout {
  static constexpr int notes_ahead = 4;
  uint4 notes[notes_ahead][most_queries * warp_size];
  Passage<ValueRegion, 128 / tile_regions> passage;
};

/// Reads a warp's notes in order, a few ahead of their use.
class NoteReader {
 public:
  __device__ NoteReader(ValueLayout& shared, const uint4* first, int count)
      : shared_(shared), first_(first), count_(count) {
#pragma unroll
    for (int note = 0; note < ahead - 1; ++note) request(note);
  }

  __device__ uint4 next() {
    request(taken_ + ahead - 1);
    asm volatile("cp.async.wait_group %0;" ::"n"(ahead - 1) : "memory");
    return shared_.notes[taken_++ % ahead][threadIdx.x];
  }

 private:
  static constexpr int ahead = ValueLayout::notes_ahead;

  __device__ void request(unsigned note) {
    copy_chunk_async(&shared_.notes[note % ahead][threadIdx.x],
                     reinterpret_cast<const std::byte*>(first_ + note * warp_size), note < count_);
    asm volatile("cp.async.commit_group;" ::: "memory");
  }

  ValueLayout& shared_;
  const uint4* first_;
  unsigned count_;
  unsigned taken_ = 0;
};

#endif

[[maybe_unused]] __global__ void __launch_bounds__(threads, 1)
    sweep_keys_kernel(const __grid_constant__ Attention a, const __grid_constant__ Plan plan) {
#ifdef STEP5_HOPPER
  Sweep sweep(a, plan, plan.first_job + blockIdx.x, shared_memory<KeyPassage>());
  if (warp_id() == most_queries) {
    sweep.fetch(plan.keys + Index{sweep.group} * plan.tiles * tile_tokens * head_chunks);
  }
  if (sweep.row < 0) return;
  Fragment q[release_head_dim / dot16_width];
  load_queries(a, first_head_of(a, sweep.row, sweep.group, plan.group_heads), plan.group_heads, q);
  uint4* note = first_note(plan, blockIdx.x);
  const auto write = [&](const auto& chunk) {
    __stcs(note, same_bits<uint4>(chunk));
    note += warp_size;
  };

  RunningTotals running;
  for (int segment = 0; segment * segment_size < sweep.slots; ++segment) {
    const SlotRange visible = SlotRange{0, sweep.slots}.within(segment);
    SlotSums dots = {};
#pragma unroll
    for (int place = 0; place < segment_regions; ++place) {
      if (place * region_size >= visible.end) break;
      const unsigned region = sweep.reach(place);
#pragma unroll
      for (int slice = 0; slice < head_chunks / 4; ++slice) {
        const Fragment k = load_matrices(region + slice * warp_size * chunk_bytes);
        TensorCores::mma(dots[place], q[2 * slice], k, 0);
        TensorCores::mma(dots[place], q[2 * slice + 1], k, 1);
      }
    }
    sweep.look_up(segment + 1);
    const SegmentSoftmax softmax(dots, {0, visible.end}, plan.scale);
#pragma unroll
    for (int step = 0; step < segment_steps; ++step) {
      if (step * dot16_width < visible.end) write(softmax.weights[step]);
    }
    write(running.add(softmax));
  }
  write(float4{running.total[0], running.total[1]});
  sweep.finish();
#endif
}

[[maybe_unused]] __global__ void __launch_bounds__(threads, 1)
    sweep_values_kernel(const __grid_constant__ Attention a, const __grid_constant__ Plan plan,
                        Bf16* y) {
#ifdef STEP5_HOPPER
  constexpr int columns = head_chunks / halves;
  const int half = blockIdx.x % halves;
  ValueLayout& shared = shared_memory<ValueLayout>();
  Sweep sweep(a, plan, plan.first_job + blockIdx.x / halves, shared.passage);
  if (warp_id() == most_queries) {
    sweep.fetch(plan.values +
                Index{sweep.group * halves + half} * plan.tiles * tile_tokens * columns);
  }
  if (sweep.row < 0) return;
  const SlotRange slots = {0, sweep.slots};
  NoteReader notes(shared, first_note(plan, blockIdx.x / halves),
                   (slots.end + dot16_width - 1) / dot16_width + slots.end_segment() + 1);

  Sums weighted[columns] = {};
  for (int segment = 0; segment < slots.end_segment(); ++segment) {
    Sums sums[columns] = {};
    const int end = least(slots.within(segment).end, segment_size);
#pragma unroll 1
    for (int slot = 0; slot < end; slot += dot16_width) {
      const auto weights = same_bits<Fragment>(notes.next());
      // The step's first region may have passed by the time that its second comes.
      unsigned region = sweep.reach(slot / region_size);
      Fragment early[columns / 4];
#pragma unroll
      for (int i = 0; i < columns / 4; ++i) {
        early[i] = load_transposed_matrices(region + i * warp_size * chunk_bytes);
      }
      if (slot + region_size < end) region = sweep.reach(slot / region_size + 1);
      // Tokens after the query are cleared, as 0 × NaN is NaN.
      const SlotRange visible = {0, end};
      const std::uint32_t masks[2] = {visible.pair_mask(slot), visible.pair_mask(slot + b_rows)};
#pragma unroll
      for (int i = 0; i < columns / 4; ++i) {
        const Fragment late = load_transposed_matrices(region + i * warp_size * chunk_bytes);
#pragma unroll
        for (int word = 0; word < 4; ++word) {
          const Fragment v = {early[i].words[word] & masks[0], late.words[word] & masks[1]};
          TensorCores::mma(sums[4 * i + word], weights, v, 0);
        }
      }
    }
    sweep.look_up(segment + 1);
    same_bits<Factors>(notes.next()).merge(weighted, sums);
  }
  const auto totals = same_bits<float4>(notes.next());
  asm volatile("cp.async.wait_all;" ::: "memory");
  sweep.finish();
  const Index first_head = first_head_of(a, sweep.row, sweep.group, plan.group_heads);
  store_heads(weighted, {totals.x, totals.y},
              HeadGates(a.gates, first_head, plan.group_heads).factors, plan.group_heads,
              y + first_head * release_head_dim + half * columns * b_rows);
#endif
}

}  // namespace

void attend_in_sweeps(const Queue& queue, const Attention& a, Bf16* y) {
  // Blocks take about equally long, so they get as few queries as leaves the waves as many.
  const Index groups = a.heads.groups;
  const Index waves =
      ceil_div(ceil_div(a.rows.count, most_queries) * groups, queue.multiprocessors);
  const Index queries = ceil_div(a.rows.count, waves * queue.multiprocessors / groups);
  const Index group_jobs = ceil_div(a.rows.count, queries);
  const Index jobs = groups * group_jobs;
  const Index jobs_at_once = least(jobs, 2 * queue.multiprocessors);

  const Index tiles = ceil_div(a.key_count, tile_tokens);
  const Index most_notes = a.segments * (segment_steps + 1) + 1;
  const auto keys = queue.scratch<uint4>(groups * tiles * tile_tokens * head_chunks);
  const auto values = queue.scratch<uint4>(groups * tiles * tile_tokens * head_chunks);
  const auto notes = queue.scratch<uint4>(jobs_at_once * queries * most_notes * warp_size);
  Plan plan{.keys = keys.get(),
            .values = values.get(),
            .notes = notes.get(),
            .most_notes = static_cast<int>(most_notes),
            .tiles = static_cast<int>(tiles),
            .queries = static_cast<int>(queries),
            .group_jobs = static_cast<int>(group_jobs),
            .group_heads = static_cast<int>(a.heads.per_group()),
            .scale = attention_scale(a.heads.dim)};
  launch(queue, warp_for_each(groups * tiles * tile_regions), pack_kernel, a, plan);
#ifdef STEP5_HOPPER
  for (; plan.first_job < jobs; plan.first_job += jobs_at_once) {
    const Index count = least(jobs_at_once, jobs - plan.first_job);
    launch(queue, {count, threads, sizeof(KeyPassage)}, sweep_keys_kernel, a, plan);
    launch(queue, {count * halves, threads, sizeof(ValueLayout)}, sweep_values_kernel, a, plan, y);
  }
#endif
}

}  // namespace step5::cuda::kernels
