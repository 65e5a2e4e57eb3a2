// Which keys a query sees, and in which slots.
#pragma once

#include "ref_cuda/kernels/attention/attention.hpp"
#include "ref_cuda/kernels/attention/segment.cuh"

namespace step5::cuda::kernels {

__device__ inline SlotRange window_slots(Index position, Index window) {
  const int end = static_cast<int>(position) + 1;
  return {position < window ? 0 : end - static_cast<int>(window), end};
}

/// The slots end at the first −1, or at the first token after the query. This is where they end
/// at the latest because of the list's region at `place`.
__device__ inline int end_at(int place, int region, int region_size, int position) {
  const int seen = region < 0 ? 0 : max(position + 1 - region * region_size, 0);
  return seen < region_size ? place * region_size + seen : INT_MAX;
}

/// What the heads of one group of one query see.
class VisibleKeys {
 public:
  __device__ VisibleKeys(const Attention& attention, Index row, int group)
      : a_(attention), row_(row), group_(group) {}

  __device__ const int* list() const {
    return a_.regions + (row_ * a_.heads.groups + group_) * a_.listed;
  }

  /// The whole warp must make this call.
  __device__ SlotRange slots() const {
    if (a_.regions == nullptr) return window_slots(a_.rows[row_], a_.window);
    const int position = static_cast<int>(a_.rows[row_]);
    const int size = 1 << a_.region_bits;
    int end = static_cast<int>(a_.listed) * size;
#pragma unroll 8
    for (int place = lane_id(); place < static_cast<int>(a_.listed); place += warp_size) {
      end = min(end, end_at(place, list()[place], size, position));
    }
    return {0, __reduce_min_sync(all_lanes, end)};
  }

  /// The row of the keys and of the values in a slot, or −1 unless that is among `wanted`.
  __device__ int row_in(int slot, SlotRange wanted) const {
    const int bits = a_.region_bits;
    const int safe = max(least(slot, wanted.end - 1), 0);  // so that the look-up needs no branch
    const int key =
        a_.regions == nullptr ? slot : list()[safe >> bits] << bits | (slot & ~(~0U << bits));
    const int row = (key - static_cast<int>(a_.first_key)) * static_cast<int>(a_.heads.groups);
    return wanted.contains(slot) ? row + group_ : -1;
  }

 private:
  const Attention& a_;
  Index row_;
  int group_;
};

}  // namespace step5::cuda::kernels
