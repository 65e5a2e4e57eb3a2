// The selector for lists whose keys a block can hold in registers, a run of 16 in each thread.
//
// A longer list takes two rounds. The first ranks the runs by their maxima, and keeps topk runs.
// Each of those has a score that goes before all scores of the runs that were dropped, ties
// included, so the second round need look at the kept runs alone. Neither round's size depends on
// the scores: there is no threshold to guess, and no buffer to overflow.
#include <algorithm>

#include "ref_cuda/kernels/indexer/paths.hpp"
#include "ref_cuda/kernels/indexer/radix.cuh"

namespace step5::cuda::kernels {
namespace {

constexpr int run_length = 16;
constexpr int most_threads = 1024;
constexpr int key_bytes = sizeof(std::uint32_t);
/// Below the key of any score.
constexpr std::uint32_t absent = 0;

__host__ __device__ constexpr int runs_in(int count) {
  return (count + run_length - 1) / run_length;
}

struct Run {
  std::uint32_t keys[run_length];
};

__device__ Run load_run(const float* scores, int count, int run) {
  const float* first = scores + run * run_length;
  const int present = count - run * run_length;
  alignas(16) float loaded[run_length] = {};
  if (present >= run_length && reinterpret_cast<std::uintptr_t>(first) % sizeof(float4) == 0) {
#pragma unroll
    for (int i = 0; i < run_length; i += 4) {
      *reinterpret_cast<float4*>(loaded + i) = *reinterpret_cast<const float4*>(first + i);
    }
  } else {
#pragma unroll
    for (int i = 0; i < run_length; ++i) {
      if (i < present) loaded[i] = first[i];
    }
  }
  Run result;
#pragma unroll
  for (int i = 0; i < run_length; ++i) result.keys[i] = i < present ? radix_key(loaded[i]) : absent;
  return result;
}

/// A score whose radix_key() this is.
__device__ float score_of(std::uint32_t key) {
  return float_from(key >> 31 != 0 ? key & 0x7FFFFFFF : ~key);
}

/// A thread for each run, and `list_blocks` blocks for each list.
__global__ void maxima_kernel(Selection selection, unsigned list_blocks, Lists<float> maxima) {
  begin_kernel();
  const unsigned list = blockIdx.x / list_blocks;
  const int run = blockIdx.x % list_blocks * blockDim.x + threadIdx.x;
  const int count = selection.own_region(list);
  if (run >= runs_in(count)) return;
  std::uint32_t top = absent;
  for (const std::uint32_t key : load_run(selection.scores[list], count, run).keys) {
    top = max(top, key);
  }
  maxima[list][run] = score_of(top);
}

struct Board {
  Histogram by_byte[key_bytes];
  int by_warp[warp_size];
  int kept[most_threads];
};

/// Every warp reads each histogram for itself, which spares a barrier.
__device__ Cut find_cut(Board& board, const Run& run, int topk) {
#pragma unroll 1
  for (int i = threadIdx.x; i < sizeof board.by_byte / sizeof(int4); i += blockDim.x) {
    reinterpret_cast<int4*>(board.by_byte)[i] = {};
  }
  __syncthreads();
  Cut cut{0, topk, false};
#pragma unroll 1
  for (int byte = key_bytes - 1; !cut.settled; --byte) {
    Histogram& histogram = board.by_byte[byte];
#pragma unroll
    for (const std::uint32_t key : run.keys) {
      atomicAdd(&histogram.counts[min((key ^ cut.key) >> 8 * byte, radix_bins)], 1);
    }
    __syncthreads();
    cut = narrowed(cut, histogram, 8 * byte);
  }
  return cut;
}

/// Leaves the ids of the topk greatest in board.kept, in ascending order. The threads' runs ascend.
__device__ void keep_greatest(Board& board, const float* scores, int count, int own_run, int topk) {
  const Run run = load_run(scores, count, own_run);
  const Cut cut = find_cut(board, run, topk);
  unsigned above = 0;
  unsigned equal = 0;
#pragma unroll
  for (int i = 0; i < run_length; ++i) {
    if (run.keys[i] > cut.key) above |= 1U << i;
    if (run.keys[i] == cut.key) equal |= 1U << i;
  }

  // Both counts go through one scan, in the halves of a word.
  const int own = __popc(equal) << 16 | __popc(above);
  const int through = sum_through_lane(own);
  if (lane_id() == warp_size - 1) board.by_warp[warp_id()] = through;
  __syncthreads();
  const int before =
      through - own +
      __reduce_add_sync(all_lanes, lane_id() < warp_id() ? board.by_warp[lane_id()] : 0);

  const int equals_before = least(before >> 16, cut.equals);
  while (equals_before + __popc(equal) > cut.equals) equal ^= 0x80000000U >> __clz(equal);
  int place = (before & 0xFFFF) + equals_before;
  for (unsigned kept = above | equal; kept != 0; kept &= kept - 1) {
    board.kept[place++] = own_run * run_length + __ffs(kept) - 1;
  }
  __syncthreads();
}

/// A block for each list.
__global__ void __launch_bounds__(most_threads)
    rounds_kernel(Selection selection, Lists<const float> maxima, int* y) {
  begin_kernel();
  __shared__ Board board;
  const int topk = static_cast<int>(selection.indexer.topk);
  const int own = selection.own_region(blockIdx.x);
  y += blockIdx.x * (selection.indexer.topk + 1);
  if (own <= topk) return list_every_region(own, topk, y);

  int run = threadIdx.x;
#pragma unroll 1
  for (bool last = runs_in(own) <= blockDim.x;; last = true) {
    keep_greatest(board, last ? selection.scores[blockIdx.x] : maxima[blockIdx.x],
                  last ? own : runs_in(own), run, topk);
    if (last) break;
    run = run < topk ? board.kept[run] : runs_in(own);
  }
#pragma unroll 1
  for (int i = threadIdx.x; i <= topk; i += blockDim.x) y[i] = i < topk ? board.kept[i] : own;
}

}  // namespace

bool register_selection_fits(const Selection& selection) {
  return selection.indexer.topk <= most_threads &&
         selection.regions <= most_threads * run_length * run_length;
}

void register_selection(const Queue& queue, const Selection& selection, int* y) {
  const int runs = runs_in(static_cast<int>(selection.regions));
  Index threads = std::max(runs, 2 * warp_size);
  Scratch<float> memory;
  Lists<float> maxima{nullptr, runs_in(runs) * run_length};
  if (runs > most_threads) {
    threads = std::max<Index>(selection.indexer.topk, runs_in(runs));
    memory = queue.scratch<float>(selection.lists() * maxima.pitch);
    maxima.data = memory.get();
    constexpr int block_runs = 256;
    const Index list_blocks = ceil_div(runs, block_runs);
    launch(queue, {selection.lists() * list_blocks, block_runs}, maxima_kernel, selection,
           static_cast<unsigned>(list_blocks), maxima);
  }
  launch(queue, {selection.lists(), static_cast<int>(round_up(threads, warp_size))}, rounds_kernel,
         selection, Lists<const float>{maxima.data, maxima.pitch}, y);
}

}  // namespace step5::cuda::kernels
