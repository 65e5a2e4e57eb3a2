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

constexpr int head_chunks = release_head_dim * sizeof(Bf16) / chunk_bytes;
constexpr int halves = 2;
constexpr int half_chunks = head_chunks / halves;
using KeyRegion = PackedRegion<head_chunks>;
using ValueRegion = PackedRegion<half_chunks>;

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

/// What ldmatrix would give this lane of eight chunks, from device memory.
__device__ inline std::uint32_t lane_word(const uint4 (&chunks)[release_region]) {
  return reinterpret_cast<const std::uint32_t*>(chunks)[lane_id()];
}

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

/// One warp's hold on the ring's tiles. Every turn must be given up in the end.
template <class AnyRing>
class TileHold {
 public:
  __device__ explicit TileHold(AnyRing& ring) : barriers_(ring.barriers) {}

  /// Goes one turn towards move(), without a wait. True if the turns up to `last` have arrived.
  __device__ bool try_move(unsigned first, unsigned last) {
    arrived_ += __all_sync(all_lanes, barriers_.has_arrived(arrived_));
    if (held_ < least(first, arrived_)) barriers_.release_lane(held_++);
    return last < arrived_;
  }

  /// Gives up the turns before `first`, and waits for those up to `last`.
  __device__ void move(unsigned first, unsigned last) {
#pragma unroll 1
    for (; held_ < least(first, arrived_); ++held_) barriers_.release_lane(held_);
#pragma unroll 1
    for (; arrived_ <= last; ++arrived_) {
      barriers_.await(arrived_);
      if (arrived_ < first) barriers_.release_lane(held_++);
    }
  }

 private:
  RingBarriers<AnyRing::stages>& barriers_;
  unsigned held_ = 0;     ///< the first turn not given up
  unsigned arrived_ = 0;  ///< the first not seen to have arrived
};

/// A step's slots are two regions. They are taken from the ring if all are visible, both can be
/// there at once, and the list has ascended so far. Steps are numbered within a segment.
template <class AnyRing>
class Sweep {
 public:
  __device__ Sweep(AnyRing& ring, const VisibleKeys& visible)
      : ring_(ring),
        hold_(ring),
        list_(visible.list()),
        slots_(__shfl_sync(all_lanes, visible.slots().end, 0)) {
    if (slots_ > 0) look_up(0);
  }

  __device__ int slots() const { return slots_; }
  /// Counted from a step's first slot.
  __device__ int slots_from(int step) const {
    return slots_ - segment_ * segment_size - step * dot16_width;
  }

  /// Starts to read the list, from a segment's first place to beyond its last.
  __device__ void look_up(int segment) { listed_ = listed_at(segment, lane_id()); }

  __device__ void begin(int segment) {
    segment_ = segment;
    const unsigned tile = listed_ / AnyRing::tile_regions;
    const unsigned before = __shfl_up_sync(all_lanes, tile, 1);
    if (__any_sync(all_lanes, tile < before)) reach_ = 0;
    const bool staged = tile - before < reach_ && slots_from(lane_id() / 2) >= dot16_width;
    span_ = staged ? before << tile_bits | tile : unstaged;
    address_ = shared_address(ring_.regions[listed_ % (AnyRing::stages * AnyRing::tile_regions)]);
  }

  /// The first or the second of a step.
  __device__ unsigned region(int step, int which) const {
    return listed_at(segment_, 2 * step + which);
  }
  __device__ unsigned address(int step, int which) const {
    return __shfl_sync(all_lanes, address_, 2 * step + which);
  }

  /// The tiles of a step, which may be the next segment's first.
  __device__ unsigned span(int step) const { return __shfl_sync(all_lanes, span_, 2 * step + 1); }

  /// Mostly spares enter() its work, at a time when other work can hide it. The warp must have
  /// read all that it needs of the steps before.
  __device__ void approach(unsigned span) {
    entered_ = hold_.try_move(span >> tile_bits, span & last_tile);
  }

  /// Waits for a step's regions. If this is false, they must be read from device memory.
  __device__ bool enter(int step) {
    if (entered_) [[likely]]
      return true;
    const unsigned tiles = span(step);
    if (tiles == unstaged) return false;
    hold_.move(tiles >> tile_bits, tiles & last_tile);
    return true;
  }

  __device__ void finish(unsigned turns) { hold_.move(turns, turns - 1); }

 private:
  static constexpr int tile_bits = 16;
  static constexpr unsigned last_tile = (1 << tile_bits) - 1;
  static constexpr unsigned unstaged = last_tile;
  static_assert(most_swept_regions / AnyRing::tile_regions < unstaged);

  /// Places past the end repeat the last region.
  __device__ unsigned listed_at(int segment, int place) const {
    return list_[least(segment * (segment_size / release_region) + place,
                       (slots_ - 1) / release_region)];
  }

  AnyRing& ring_;
  TileHold<AnyRing> hold_;
  const int* list_;
  int slots_;
  int segment_ = 0;
  unsigned reach_ = AnyRing::stages;  ///< tiles that a step may span
  bool entered_ = false;
  // A lane has one place of the list. The odd ones have their step's span.
  unsigned listed_ = 0;
  unsigned address_ = 0;
  unsigned span_ = 0;
};

#endif

}  // namespace step5::cuda::kernels
