// The selector for any number of regions and places. Every pass reads all the scores again and
// keeps only counts, so there is no buffer of candidates that equal scores could overflow.
#include "ref_cuda/kernels/indexer/paths.hpp"
#include "ref_cuda/kernels/indexer/radix.cuh"

namespace step5::cuda::kernels {
namespace {

constexpr int loads_in_flight = 8;

struct Tally {
  int above;
  int equal;
};

struct Counters {
  int by_lane[radix_bins][warp_size];  // a column for each lane, so that equal keys do not queue up
  Histogram by_bin;
  Tally by_warp[warp_size];
};

__device__ int warps() { return blockDim.x / warp_size; }

/// Gives each warp a run of consecutive scores, and calls visit(id, key, present) with all of its
/// lanes, 32 ids at a time in ascending order.
template <class Visit>
__device__ void scan(const float* scores, int count, Visit visit) {
  const int run = (count + blockDim.x - 1) / blockDim.x * warp_size;
  const int end = least(count, (warp_id() + 1) * run);
  for (int first = warp_id() * run; first < end; first += loads_in_flight * warp_size) {
    float loaded[loads_in_flight];
#pragma unroll
    for (int i = 0; i < loads_in_flight; ++i) {
      loaded[i] = __ldg(scores + least(first + i * warp_size + lane_id(), end - 1));
    }
#pragma unroll
    for (int i = 0; i < loads_in_flight; ++i) {
      const int id = first + i * warp_size + lane_id();
      visit(id, radix_key(loaded[i]), id < end);
    }
  }
}

/// Fixes the cut a byte at a time from the top.
__device__ Cut find_cut(Counters& counters, const float* scores, int count, int kept) {
  Cut cut{0, kept, false};
  std::uint32_t fixed_bits = 0;
  for (int shift = 24; !cut.settled; shift -= 8) {
    for (int bin = warp_id(); bin < radix_bins; bin += warps()) {
      counters.by_lane[bin][lane_id()] = 0;
    }
    __syncthreads();
    scan(scores, count, [&](int /*id*/, std::uint32_t key, bool present) {
      if (present && (key & fixed_bits) == cut.key) {
        atomicAdd(&counters.by_lane[key >> shift & 0xFF][lane_id()], 1);
      }
    });
    __syncthreads();
    for (int bin = warp_id(); bin < radix_bins; bin += warps()) {
      const int total = __reduce_add_sync(all_lanes, counters.by_lane[bin][lane_id()]);
      if (lane_id() == 0) counters.by_bin.counts[bin] = total;
    }
    __syncthreads();
    cut = narrowed(cut, counters.by_bin, shift);
    fixed_bits |= 0xFFU << shift;
  }
  return cut;
}

/// Writes the ids above the cut, and the first few on it, in ascending order.
__device__ void write_kept(Counters& counters, const float* scores, int count, Cut cut, int* kept) {
  Tally own{};
  scan(scores, count, [&](int /*id*/, std::uint32_t key, bool present) {
    own.above += present && key > cut.key;
    own.equal += present && key == cut.key;
  });
  own = {__reduce_add_sync(all_lanes, own.above), __reduce_add_sync(all_lanes, own.equal)};
  if (lane_id() == 0) counters.by_warp[warp_id()] = own;
  __syncthreads();

  const Tally earlier = lane_id() < warp_id() ? counters.by_warp[lane_id()] : Tally{};
  Tally before{__reduce_add_sync(all_lanes, earlier.above),
               __reduce_add_sync(all_lanes, earlier.equal)};
  const unsigned lower_lanes = (1U << lane_id()) - 1;
  scan(scores, count, [&](int id, std::uint32_t key, bool present) {
    if (!__any_sync(all_lanes, present && key >= cut.key)) return;
    const unsigned above = __ballot_sync(all_lanes, present && key > cut.key);
    const unsigned equal = __ballot_sync(all_lanes, present && key == cut.key);
    const int equals = before.equal + __popc(equal & lower_lanes);
    if (present && (key > cut.key || (key == cut.key && equals < cut.equals))) {
      kept[before.above + __popc(above & lower_lanes) + least(equals, cut.equals)] = id;
    }
    before = {before.above + __popc(above), before.equal + __popc(equal)};
  });
}

/// A block for each list.
__global__ void __launch_bounds__(1024) select_kernel(Selection selection, int* y) {
  begin_kernel();
  __shared__ Counters counters;
  const int topk = static_cast<int>(selection.indexer.topk);
  const int own = selection.own_region(blockIdx.x);
  const float* scores = selection.scores[blockIdx.x];
  y += blockIdx.x * (selection.indexer.topk + 1);
  if (own <= topk) return list_every_region(own, topk, y);

  write_kept(counters, scores, own, find_cut(counters, scores, own, topk), y);
  if (threadIdx.x == 0) y[topk] = own;
}

}  // namespace

void general_selection(const Queue& queue, const Selection& selection, int* y) {
  launch(queue, {selection.lists(), selection.regions > 8192 ? 1024 : 256}, select_kernel,
         selection, y);
}

}  // namespace step5::cuda::kernels
