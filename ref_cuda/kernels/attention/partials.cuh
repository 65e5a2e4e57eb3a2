// The sums of segments that different blocks have done, and their merging in ascending order.
#pragma once

#include "ref_cuda/kernels/attention/result.cuh"

namespace step5::cuda::kernels {

/// One head's sums for one segment. Its size keeps neighbours apart in the banks.
struct alignas(partial_alignment) Partial {
  float2 weighted[release_head_dim / 2];
  float2 top_and_total;  ///< the total is zero if no slot is visible
};
static_assert(sizeof(Partial) == most_partial_bytes(release_head_dim));

/// A warp merges `Tiles` tiles of one head. Its lanes find the factors of all merges at once, since
/// the running maximum does not depend on the order in which it is taken.
template <int MostSegments, int Tiles>
__device__ void merge_head(const Partial* partials, int segments, int first_tile, float gate,
                           Bf16* head) {
  constexpr int rounds = (MostSegments + warp_size - 1) / warp_size;
  const int first_pair = first_tile * warp_size + lane_id();
  float2 own[rounds] = {};
#pragma unroll
  for (int round = 0; round < rounds; ++round) {
    const int segment = round * warp_size + lane_id();
    if (segment < segments) own[round] = partials[segment].top_and_total;
  }
  float2 added[MostSegments][Tiles] = {};
#pragma unroll
  for (int n = 0; n < MostSegments * Tiles; ++n) {
    const float2* pair = &partials[n / Tiles].weighted[first_pair] + n % Tiles * warp_size;
    if (n / Tiles < segments) added[n / Tiles][n % Tiles] = *pair;
  }

  const float factor = gate_head(1.0F, gate);
  float top = -infinity();
  float total = 0.0F;
  float weighted[2 * Tiles] = {};
#pragma unroll
  for (int round = 0; round < rounds; ++round) {
    const int count = least(warp_size, MostSegments - round * warp_size);
    float after = higher(top, own[round].x);
#pragma unroll
    for (int back = 1; back < count; back *= 2) {
      after = higher(after, __shfl_up_sync(all_lanes, after, back));
    }
    const float before = __shfl_up_sync(all_lanes, after, 1);
    Blend mine = Blend::between(lane_id() == 0 ? top : before, own[round].x);
    top = __shfl_sync(all_lanes, after, warp_size - 1);
    // An empty segment's sums are +0, and adding −0 changes nothing at all.
    if (own[round].y == 0.0F) mine = {1.0F, -0.0F};
#pragma unroll
    for (int lane = 0; lane < count; ++lane) {
      const Blend blend = {__shfl_sync(all_lanes, mine.running_factor, lane),
                           __shfl_sync(all_lanes, mine.segment_factor, lane)};
      total = blend(total, __shfl_sync(all_lanes, own[round].y, lane));
#pragma unroll
      for (int tile = 0; tile < Tiles; ++tile) {
        const float2 pair = added[round * warp_size + lane][tile];
        weighted[2 * tile] = blend(weighted[2 * tile], pair.x);
        weighted[2 * tile + 1] = blend(weighted[2 * tile + 1], pair.y);
      }
    }
  }
  divide(weighted, total);
#pragma unroll
  for (int tile = 0; tile < Tiles; ++tile) {
    reinterpret_cast<std::uint32_t*>(head)[first_pair + tile * warp_size] =
        gated_pair(weighted[2 * tile], weighted[2 * tile + 1], factor);
  }
}

}  // namespace step5::cuda::kernels
