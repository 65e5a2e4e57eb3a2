// One warp's work on one segment of 128 slots, for 16 heads of one query. Keys and values come in
// tiles of 64 dimensions.
#pragma once

#include "ref_cuda/kernels/tile.cuh"

namespace step5::cuda::kernels {

constexpr int tile_dims = 64;
constexpr int segment_size = segment_slots;
using SlotTile = Tile<segment_size, tile_dims * sizeof(Bf16)>;

/// The heads' sums for one tile of dimensions.
using DimSums = Sums[tile_dims / b_rows];

/// The slots that a query sees are always consecutive.
struct SlotRange {
  int first;
  int end;

  __device__ bool contains(int slot) const { return slot >= first && slot < end; }
};

/// A lane has a share of two heads, which are numbered 0 and 1 here.
template <class Mma>
class SegmentSoftmax {
 public:
  /// `visible` counts from the segment's first slot.
  __device__ explicit SegmentSoftmax(SlotRange visible)
      : visible_(visible), partial_(visible.first > 0 || visible.end < segment_size) {}

  __device__ bool empty() const { return visible_.end <= 0 || visible_.first >= segment_size; }
  __device__ float top(int head) const { return top_[head]; }
  __device__ float total(int head) const { return total_[head]; }

  /// Continues every q·k through one tile of dimensions.
  template <class QueryTile>
  __device__ void add_keys(const QueryTile& queries, int first_head, const SlotTile& keys) {
#pragma unroll
    for (int slice = 0; slice < tile_dims / 32; ++slice) {
      const Fragment q[2] = {queries.load_a(first_head, 2 * slice),
                             queries.load_a(first_head, 2 * slice + 1)};
#pragma unroll
      for (int b = 0; b < key_bs; ++b) {
        const Fragment k = keys.load_b(b * b_rows, slice);
        Mma::mma(dots_[b], q[0], k, 0);
        Mma::mma(dots_[b], q[1], k, 1);
      }
    }
  }

  /// Turns the finished q·k into bf(e), already laid out as the As of the second product.
  __device__ void exponentiate(float scale) {
#pragma unroll
    for (int head = 0; head < 2; ++head) {
      // fmaxf skips a NaN where maximum() keeps it, but that NaN's e spoils the head either way.
      float top = -infinity();
#pragma unroll
      for (int n = 0; n < 2 * key_bs; ++n) {
        float& score = dots_[n / 2].values[2 * head + n % 2];
        score = sees(n / 2, n % 2) ? score * scale : -infinity();
        top = fmaxf(top, score);
      }
      top = fmaxf(top, __shfl_xor_sync(all_lanes, top, 1));
      top_[head] = fmaxf(top, __shfl_xor_sync(all_lanes, top, 2));

      // A masked slot's e is zero, unless the maximum is such that the head is NaN anyway.
      float total = 0.0F;
#pragma unroll
      for (int b = 0; b < key_bs; ++b) {
        const float even = exponential(dots_[b].values[2 * head] - top_[head]);
        const float odd = exponential(dots_[b].values[2 * head + 1] - top_[head]);
        total = (total + even) + odd;
        weights_[b / 2].words[b % 2 * 2 + head] = round_pair(even, odd);
      }
      total += __shfl_xor_sync(all_lanes, total, 1);
      total_[head] = total + __shfl_xor_sync(all_lanes, total, 2);
    }
  }

  /// Σ bf(e)·v for one tile of dimensions.
  __device__ void weigh(const SlotTile& values, DimSums& sums) const {
    partial_ ? weigh<true>(values, sums) : weigh<false>(values, sums);
  }

 private:
  static constexpr int key_bs = segment_size / b_rows;

  __device__ bool sees(int b, int i) const {
    return !partial_ || visible_.contains(b * b_rows + Sums::b_row(i));
  }

  /// bf() of both, in one instruction.
  __device__ static std::uint32_t round_pair(float low, float high) {
    std::uint32_t pair;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
  }

  /// A tile may hold values that only other queries see. They are cleared, as 0 × NaN is NaN.
  template <bool Masked>
  __device__ void weigh(const SlotTile& values, DimSums& sums) const {
    const auto mask = [&](int b) {
      return (sees(b, 0) ? 0xFFFFU : 0) | (sees(b, 1) ? ~0xFFFFU : 0);
    };
#pragma unroll
    for (int step = 0; step < key_bs / 2; ++step) {
#pragma unroll
      for (int column = 0; column < tile_dims / 16; ++column) {
        Fragment v = values.load_b_transposed(step * dot16_width, column);
        if constexpr (Masked) {
#pragma unroll
          for (int word = 0; word < 4; ++word) v.words[word] &= mask(2 * step + word % 2);
        }
        Mma::mma(sums[2 * column], weights_[step], v, 0);
        Mma::mma(sums[2 * column + 1], weights_[step], v, 1);
      }
    }
  }

  SlotRange visible_;
  bool partial_;
  Sums dots_[key_bs] = {};
  Fragment weights_[key_bs / 2];
  float top_[2];
  float total_[2];
};

}  // namespace step5::cuda::kernels
