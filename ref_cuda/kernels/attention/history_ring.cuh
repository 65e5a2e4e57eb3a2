// The history's way through a block's shared memory in a sweep, and one warp's way along its list.
#pragma once

#include "ref_cuda/kernels/attention/result.cuh"
#include "ref_cuda/kernels/attention/visible_keys.cuh"
#include "ref_cuda/kernels/ring.cuh"

namespace step5::cuda::kernels {

static_assert(release_region == b_rows);

/// Some chunks of a region's tokens, in the order in which ldmatrix takes them.
template <int Chunks>
using PackedRegion = uint4[Chunks][release_region];

/// A ring of tiles, which are what passes in one turn.
template <class Region, int TileRegions, int Stages>
struct HistoryRing {
  static constexpr unsigned tile_regions = TileRegions;
  static constexpr unsigned stages = Stages;
  using Packed = Region;

  Region regions[Stages * TileRegions];
  RingBarriers<Stages> barriers;
};

#ifdef STEP5_HOPPER

/// By one thread.
template <class AnyRing>
__device__ void feed(AnyRing& ring, const typename AnyRing::Packed* history, unsigned turns) {
  constexpr int bytes = sizeof *history * AnyRing::tile_regions;
#pragma unroll 1
  for (unsigned turn = 0; turn < turns; ++turn) {
    copy_bytes_async(ring.regions[ring.barriers.stage(turn) * AnyRing::tile_regions],
                     history + turn * AnyRing::tile_regions, bytes,
                     ring.barriers.claim(turn, bytes));
  }
}

/// A step's slots are two regions. They are taken from the ring if both can be there at once.
template <class AnyRing>
class Sweep {
 public:
  __device__ Sweep(AnyRing& ring, const VisibleKeys& visible)
      : ring_(ring), list_(visible.list()), slots_(__shfl_sync(all_lanes, visible.slots().end, 0)) {
    if (slots_ > 0) look_up(0);
  }

  __device__ int slots() const { return slots_; }

  /// Starts to read a segment's part of the list. Places past the end repeat the last region.
  __device__ void look_up(int segment) {
    listed_ = list_[least(place(segment), (slots_ - 1) / release_region)];
  }

  /// Marks the steps that are routine: they are whole, and in the same tiles as the step before.
  __device__ void begin(int segment) {
    const unsigned tile = listed_ / AnyRing::tile_regions;
    const bool moved = tile != __shfl_up_sync(all_lanes, tile, 2);
    eventful_ = __ballot_sync(all_lanes, moved || place(segment) >= slots_ / release_region) | 3;
  }

  __device__ bool routine(int step) const { return (eventful_ & 3 << 2 * step) == 0; }

  /// The first or the second of a step.
  __device__ unsigned region(int step, int which) const {
    return __shfl_sync(all_lanes, listed_, 2 * step + which);
  }

  /// Waits for the regions of a step that is not routine. If they are far apart, or the list does
  /// not ascend, this is false and they must be read from device memory.
  __device__ bool reach(int step) {
    const unsigned first = region(step, 0) / AnyRing::tile_regions;
    const unsigned second = region(step, 1) / AnyRing::tile_regions;
    if (first < held_ || second - first >= AnyRing::stages) [[unlikely]] {
      eventful_ = all_lanes;
      return false;
    }
    hold(first, second + 1);
    return true;
  }

  __device__ unsigned address(unsigned region) const {
    return shared_address(ring_.regions[region % (AnyRing::stages * AnyRing::tile_regions)]);
  }

  /// Gives up the turns before `first`, and waits for those before `end`. In the end a warp must
  /// give up all.
  __device__ void hold(unsigned first, unsigned end) {
#pragma unroll 1
    for (; held_ < least(first, arrived_); ++held_) ring_.barriers.release_lane(held_);
#pragma unroll 1
    for (; arrived_ < end; ++arrived_) {
      ring_.barriers.await(arrived_);
      if (arrived_ < first) ring_.barriers.release_lane(arrived_);
    }
    held_ = first;
  }

 private:
  __device__ static int place(int segment) {
    constexpr int places = segment_size / release_region;
    return segment * places + lane_id() % places;
  }

  AnyRing& ring_;
  const int* list_;
  int slots_;
  unsigned listed_ = 0;
  unsigned eventful_ = 0;  ///< two bits for each step
  unsigned held_ = 0;      ///< the first turn not given up
  unsigned arrived_ = 0;   ///< the first not waited for
};

#endif

}  // namespace step5::cuda::kernels
