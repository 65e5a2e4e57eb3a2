// From a head's finished sums to its place in the result.
#pragma once

#include "ref_cuda/kernels/attention/paths.hpp"
#include "ref_cuda/kernels/attention/segment.cuh"

namespace step5::cuda::kernels {

constexpr int head_tiles = release_head_dim / tile_dims;

/// What a head is multiplied by. `head` counts through all rows.
__device__ inline float gate_factor(const Bf16* gates, Index head) {
  return gates != nullptr ? gate_head(1.0F, gates[head]) : 1.0F;
}

/// Two elements of the result, from their quotients.
__device__ inline std::uint32_t gated_pair(float low, float high, float gate) {
  const std::uint32_t pair = round_pair(low, high);
  return round_pair(float_from(pair << 16) * gate, float_from(pair & ~0xFFFFU) * gate);
}

/// Divides one head's sums by its Σe, which is at least 1. Unless a sum is tiny or infinite these
/// are the steps of the compiler's own division, but the reciprocal is shared and nothing branches.
template <int Count>
__device__ void divide(Sums (&sums)[Count], int head, float total) {
  const auto for_each = [&](auto body) {
#pragma unroll
    for (int n = 0; n < 2 * Count; ++n) body(sums[n / 2].values[2 * head + n % 2]);
  };
  float smallest = infinity();
  float largest = 0.0F;
  for_each([&](float sum) {
    smallest = fminf(smallest, fabsf(sum));
    largest = fmaxf(largest, fabsf(sum));
  });
  if (smallest < 0x1p-64F || largest > 0x1p64F) return for_each([&](float& sum) { sum /= total; });
  float estimate;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(estimate) : "f"(total));
  const float reciprocal = fmaf(estimate, fmaf(estimate, -total, 1.0F), estimate);
  for_each([&](float& sum) {
    const float quotient = sum * reciprocal;
    sum = fmaf(reciprocal, fmaf(quotient, -total, sum), quotient);
  });
}

/// The number of a group's first head, counted through all rows.
__device__ inline Index first_head_of(const Attention& a, Index row, int group, int group_heads) {
  return row * a.heads.count + group * group_heads;
}

/// Writes a warp's sums for some dimensions of a group's heads, which have the release's size.
template <int Count>
__device__ void store_heads(Sums (&sums)[Count], const float (&total)[2], const float (&gate)[2],
                            int group_heads, Bf16* first) {
#pragma unroll
  for (int head = 0; head < 2; ++head) {
    if (Sums::a_row(2 * head) >= group_heads) continue;
    divide(sums, head, total[head]);
    auto* pairs = reinterpret_cast<std::uint32_t*>(
        first + Sums::a_row(2 * head) * release_head_dim + Sums::b_row(0));
#pragma unroll
    for (int b = 0; b < Count; ++b) {
      const float* pair = &sums[b].values[2 * head];
      pairs[b * b_rows / 2] = gated_pair(pair[0], pair[1], gate[head]);
    }
  }
}

/// The gate factors of a lane's two heads.
struct HeadGates {
  __device__ HeadGates(const Bf16* gates, Index first_head, int group_heads)
      : factors{gate_factor(gates, first_head + least(Sums::a_row(0), group_heads - 1)),
                gate_factor(gates, first_head + least(Sums::a_row(2), group_heads - 1))} {}

  float factors[2];
};

}  // namespace step5::cuda::kernels
