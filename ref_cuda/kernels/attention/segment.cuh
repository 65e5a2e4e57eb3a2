// One warp's arithmetic on segments of 128 slots, for 16 heads of one query. A lane has a share of
// two heads, which are numbered 0 and 1 here. Keys and values come in tiles of 64 dimensions.
#pragma once

#include "ref_cuda/kernels/tile.cuh"

namespace step5::cuda::kernels {

constexpr int tile_dims = 64;
constexpr int segment_size = segment_slots;
constexpr int segment_steps = segment_size / dot16_width;
using SlotTile = Tile<segment_size, tile_dims * sizeof(Bf16)>;

/// The heads' q·k for one segment.
using SlotSums = Sums[segment_size / b_rows];
/// The heads' sums for one tile of dimensions.
using DimSums = Sums[tile_dims / b_rows];

/// The slots that a query sees are always consecutive.
struct SlotRange {
  int first;
  int end;

  __device__ bool contains(int slot) const { return slot >= first && slot < end; }
  __device__ int first_segment() const { return first / segment_size; }
  __device__ int end_segment() const { return (end + segment_size - 1) / segment_size; }

  /// Counted from a segment's first slot, as the rest of these functions expect.
  __device__ SlotRange within(int segment) const {
    return {first - segment * segment_size, end - segment * segment_size};
  }
  __device__ bool none() const { return end <= 0 || first >= segment_size; }
  __device__ bool all() const { return first <= 0 && end >= segment_size; }

  /// Keeps those of this lane's two values that are visible, among the eight slots from `slot` on.
  __device__ std::uint32_t pair_mask(int slot) const {
    return (contains(slot + Sums::b_row(0)) ? 0xFFFFU : 0) |
           (contains(slot + Sums::b_row(1)) ? ~0xFFFFU : 0);
  }
};

/// maximum() in one instruction, except for the sign of a zero, which exp does not see.
__device__ inline float higher(float a, float b) {
  float result;
  asm("max.NaN.f32 %0, %1, %2;" : "=f"(result) : "f"(a), "f"(b));
  return result;
}

/// exponential() of what is never positive, without a branch. NaN gives zero: see spoiled_by().
__device__ inline float decay(float x) {
  const float e = exponential_in_range(x);
  float result;
  asm("{ .reg .pred kept; setp.ge.f32 kept, %2, -87.0; selp.f32 %0, %1, 0.0, kept; }"
      : "=f"(result)
      : "f"(e), "f"(x));
  return result;
}

/// An exp has a NaN argument only if some segment's maximum is not finite, and then the whole head
/// is NaN. So it is enough that this segment's Σe becomes NaN.
__device__ inline float spoiled_by(float top, float total) { return total + (top - top); }

/// Over the four lanes that share a head, in the order of Σe.
template <class Combine>
__device__ float fold_head(float value, Combine combine) {
  value = combine(value, __shfl_xor_sync(all_lanes, value, 1));
  return combine(value, __shfl_xor_sync(all_lanes, value, 2));
}

/// Gives the slots that are not `visible` an e of zero.
template <int Count>
__device__ void mask_dots(Sums (&dots)[Count], SlotRange visible) {
#pragma unroll
  for (int n = 0; n < 4 * Count; ++n) {
    if (!visible.contains(n / 4 * b_rows + Sums::b_row(n))) dots[n / 4].values[n % 4] = -infinity();
  }
}

/// A head's largest q·k.
template <int Count>
__device__ float largest_dot(const Sums (&dots)[Count], int head) {
  float even = dots[0].values[2 * head];
  float odd = dots[0].values[2 * head + 1];
#pragma unroll
  for (int b = 1; b < Count; ++b) {
    even = higher(even, dots[b].values[2 * head]);
    odd = higher(odd, dots[b].values[2 * head + 1]);
  }
  return fold_head(higher(even, odd), higher);
}

/// A segment's maximum and Σe, for each of the lane's heads.
struct SegmentTotals {
  /// Takes in the scores of a step's two Sums, and gives their bf(e) as an A. Steps come in order.
  __device__ Fragment add(const Sums& first, const Sums& second) {
    Fragment weights;
#pragma unroll
    for (int n = 0; n < 4; ++n) {
      const int head = n % 2;
      const Sums& scores = n < 2 ? first : second;
      const float even = decay(scores.values[2 * head] - top[head]);
      const float odd = decay(scores.values[2 * head + 1] - top[head]);
      total[head] = (total[head] + even) + odd;
      weights.words[n] = round_pair(even, odd);
    }
    return weights;
  }

  __device__ void finish() {
#pragma unroll
    for (int head = 0; head < 2; ++head) {
      total[head] =
          spoiled_by(top[head], fold_head(total[head], [](float a, float b) { return a + b; }));
    }
  }

  float top[2] = {};
  float total[2] = {};
};

__device__ inline Sums scores_of(const Sums& dots, float scale) {
  const float(&d)[4] = dots.values;
  return {d[0] * scale, d[1] * scale, d[2] * scale, d[3] * scale};
}

struct SegmentSoftmax : SegmentTotals {
  __device__ SegmentSoftmax(SlotSums& dots, SlotRange visible, float scale) {
    if (!visible.all()) mask_dots(dots, visible);
    // Rounding keeps the order, so the largest q·k has the largest score.
    top[0] = largest_dot(dots, 0) * scale;
    top[1] = largest_dot(dots, 1) * scale;
#pragma unroll
    for (int step = 0; step < segment_steps; ++step) {
      weights[step] = add(scores_of(dots[2 * step], scale), scores_of(dots[2 * step + 1], scale));
    }
    finish();
  }

  /// Σ bf(e)·v for one tile of dimensions. The tile may hold values that only other queries see.
  /// If `Masked` they are cleared, as 0 × NaN is NaN.
  template <class Mma, bool Masked>
  __device__ void weigh(const SlotTile& values, SlotRange visible, DimSums& sums) const {
#pragma unroll
    for (int step = 0; step < segment_steps; ++step) {
      const int slot = step * dot16_width;
      if (Masked && (slot >= visible.end || slot + dot16_width <= visible.first)) continue;
      const std::uint32_t masks[2] = {visible.pair_mask(slot), visible.pair_mask(slot + b_rows)};
#pragma unroll
      for (int column = 0; column < tile_dims / 16; ++column) {
        Fragment v = values.load_b_transposed(slot, column);
        if constexpr (Masked) {
#pragma unroll
          for (int word = 0; word < 4; ++word) v.words[word] &= masks[word % 2];
        }
        Mma::mma(sums[2 * column], weights[step], v, 0);
        Mma::mma(sums[2 * column + 1], weights[step], v, 1);
      }
    }
  }

  Fragment weights[segment_steps];  ///< bf(e), laid out as the As of the second product
};

/// The factors of a Merge, by decay().
struct Blend {
  __device__ static Blend between(float running_top, float segment_top) {
    const float top = higher(running_top, segment_top);
    return {decay(running_top - top), decay(segment_top - top)};
  }

  __device__ float operator()(float running, float segment) const {
    return fmaf(segment, segment_factor, running * running_factor);
  }

  float running_factor;
  float segment_factor;
};

/// How one segment's sums join the running ones, for each of the lane's heads.
struct Factors {
  template <int Count>
  __device__ void merge(Sums (&sums)[Count], const Sums (&added)[Count]) const {
#pragma unroll
    for (int n = 0; n < 4 * Count; ++n) {
      float& sum = sums[n / 4].values[n % 4];
      sum = heads[n % 4 / 2](sum, added[n / 4].values[n % 4]);
    }
  }

  Blend heads[2];
};

/// The maximum and Σe of the segments so far.
struct RunningTotals {
  __device__ Factors add(const SegmentTotals& segment) {
    Factors factors;
#pragma unroll
    for (int head = 0; head < 2; ++head) {
      factors.heads[head] = Blend::between(top[head], segment.top[head]);
      top[head] = higher(top[head], segment.top[head]);
      total[head] = factors.heads[head](total[head], segment.total[head]);
    }
    return factors;
  }

  float top[2] = {-infinity(), -infinity()};
  float total[2] = {};
};

}  // namespace step5::cuda::kernels
