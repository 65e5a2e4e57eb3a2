// From a head's finished sums to its place in the result.
#pragma once

#include "ref_cuda/kernels/attention/paths.hpp"
#include "ref_cuda/kernels/attention/segment.cuh"

namespace step5::cuda::kernels {

constexpr int head_tiles = release_head_dim / tile_dims;
constexpr int release_region = 1 << release_region_bits;

/// A head's gate, or one that changes nothing. `head` counts through all rows.
__device__ inline float gate_of(const Bf16* gates, Index head) {
  return gates != nullptr ? gates[head] : infinity();
}

/// Two elements of the result, from their quotients and gate_head(1, gate).
__device__ inline std::uint32_t gated_pair(float low, float high, float factor) {
  const std::uint32_t pair = round_pair(low, high);
  return round_pair(float_from(pair << 16) * factor, float_from(pair & ~0xFFFFU) * factor);
}

/// Divides one head's sums by its Σe, which is at least 1. Unless a sum is tiny or infinite these
/// are the steps of the compiler's own division, but the reciprocal is shared and nothing branches.
template <int Count>
__device__ void divide(float (&sums)[Count], float total) {
  float smallest = infinity();
  float largest = 0.0F;
#pragma unroll
  for (const float sum : sums) {
    smallest = fminf(smallest, fabsf(sum));
    largest = fmaxf(largest, fabsf(sum));
  }
  if (smallest < 0x1p-64F || largest > 0x1p64F) [[unlikely]] {
#pragma unroll 1
    for (int i = 0; i < Count; ++i) {  // rotates them, since registers have no index
      const float quotient = sums[0] / total;
#pragma unroll
      for (int n = 1; n < Count; ++n) sums[n - 1] = sums[n];
      sums[Count - 1] = quotient;
    }
    return;
  }
  float estimate;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(estimate) : "f"(total));
  const float reciprocal = fmaf(estimate, fmaf(estimate, -total, 1.0F), estimate);
#pragma unroll
  for (float& sum : sums) {
    const float quotient = sum * reciprocal;
    sum = fmaf(reciprocal, fmaf(quotient, -total, sum), quotient);
  }
}

/// The number of a group's first head, counted through all rows.
__device__ inline Index first_head_of(const Attention& a, Index row, int group, int group_heads) {
  return row * a.heads.count + group * group_heads;
}

/// Four lanes that share a head each have a pair of four chunks. Now each gets one whole chunk.
__device__ inline uint4 gather_chunk(std::uint32_t (&pairs)[4]) {
#pragma unroll
  for (int bit = 1; bit <= 2; bit *= 2) {
    const bool upper = (lane_id() & bit) != 0;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if ((i & bit) != 0) continue;
      const std::uint32_t got = __shfl_xor_sync(all_lanes, upper ? pairs[i] : pairs[i + bit], bit);
      pairs[i] = upper ? got : pairs[i];
      pairs[i + bit] = upper ? pairs[i + bit] : got;
    }
  }
  return {pairs[0], pairs[1], pairs[2], pairs[3]};
}

/// Where a warp's heads go, if they have the release's size.
class HeadWriter {
 public:
  /// Starts to read the gates.
  __device__ HeadWriter(const Bf16* gates, Index first_head, int group_heads, Bf16* y)
      : gates_{gate_of(gates, first_head + least(Sums::a_row(0), group_heads - 1)),
               gate_of(gates, first_head + least(Sums::a_row(2), group_heads - 1))},
        group_heads_(group_heads),
        first_(y + first_head * release_head_dim) {}

  /// `sums_of(b)` are the Sums of the b-th eight dimensions from `first_dim` on.
  template <int Count, class SumsOf>
  __device__ void write(SumsOf sums_of, const float (&total)[2], int first_dim) const {
#pragma unroll
    for (int head = 0; head < 2; ++head) {
      float sums[2 * Count];
#pragma unroll
      for (int n = 0; n < 2 * Count; ++n) sums[n] = sums_of(n / 2).values[2 * head + n % 2];
      divide(sums, total[head]);
      const float factor = gate_head(1.0F, gates_[head]);
      const int row = Sums::a_row(2 * head);
      auto* chunks = reinterpret_cast<uint4*>(first_ + row * release_head_dim + first_dim);
#pragma unroll
      for (int b = 0; b < Count; b += 4) {
        std::uint32_t pairs[4];
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          pairs[i] = gated_pair(sums[2 * (b + i)], sums[2 * (b + i) + 1], factor);
        }
        const uint4 chunk = gather_chunk(pairs);
        if (row < group_heads_) chunks[b + lane_id() % 4] = chunk;
      }
    }
  }

 private:
  float gates_[2];
  int group_heads_;
  Bf16* first_;
};

}  // namespace step5::cuda::kernels
