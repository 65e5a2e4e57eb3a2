// What the two selectors share: the cut is fixed a byte of the key at a time, from the top.
#pragma once

#include "ref_cuda/kernels/launch.cuh"

namespace step5::cuda::kernels {

constexpr int radix_bins = 256;

struct alignas(16) Histogram {
  int counts[radix_bins + 1];  ///< the last takes the keys that do not count, to spare a branch
};

/// Every key above `key` is kept, and the first `equals` that equal it.
struct Cut {
  std::uint32_t key;
  int equals;
  bool settled;  ///< whether the remaining bytes can no longer matter
};

/// The sum of this lane's value and those of the lanes before it.
__device__ inline int sum_through_lane(int value) {
#pragma unroll
  for (int distance = 1; distance < warp_size; distance *= 2) {
    const int earlier = __shfl_up_sync(all_lanes, value, distance);
    if (lane_id() >= distance) value += earlier;
  }
  return value;
}

/// A warp finds the bin, from the top, in which the open places run out. The histogram counts the
/// byte at `shift` of the keys that match the cut so far.
__device__ inline Cut narrowed(Cut cut, const Histogram& histogram, int shift) {
  constexpr int lane_bins = radix_bins / warp_size;
  const int lowest = radix_bins - (lane_id() + 1) * lane_bins;
  int own = 0;
#pragma unroll
  for (int i = 0; i < lane_bins; ++i) own += histogram.counts[lowest + i];
  const int through = sum_through_lane(own);
  const int lane = __popc(__ballot_sync(all_lanes, through < cut.equals));
  const int open = cut.equals - __shfl_sync(all_lanes, through - own, lane);

  // Then that lane's bins, one to a lane.
  const int highest = radix_bins - 1 - lane * lane_bins;
  const int count = lane_id() < lane_bins ? histogram.counts[highest - lane_id()] : 0;
  const int reached = sum_through_lane(count);
  const int passed = __popc(__ballot_sync(all_lanes, reached < open));
  const int equals = open - __shfl_sync(all_lanes, reached - count, passed);
  return {cut.key | static_cast<std::uint32_t>(highest - passed) << shift, equals,
          shift == 0 || equals == __shfl_sync(all_lanes, count, passed)};
}

/// The selection of a query that has no more candidates than places.
__device__ inline void list_every_region(int own, int topk, int* y) {
#pragma unroll 1
  for (int i = threadIdx.x; i <= topk; i += blockDim.x) y[i] = i <= own ? i : -1;
}

}  // namespace step5::cuda::kernels
