// The kernels behind attend(). All give the same bits.
#pragma once

#include "ref_cuda/kernels/attention/attention.hpp"

namespace step5::cuda::kernels {

/// Few queries leave each segment's sums in scratch space. For a head they are the maximum, Σe,
/// and Σ bf(e)·v for each dimension.
constexpr int partial_header = 2;
constexpr int partial_alignment = 32;
constexpr Index most_partial_bytes(Index dim) {
  return round_up((partial_header + dim) * Index{sizeof(float)}, partial_alignment);
}

/// Any shape, on any card.
void attend_generally(const Queue& queue, const Attention& attention, Bf16* y);

// The others need Hopper, consecutive queries, heads and regions of the release's size, and no more
// heads in a group than the release has.

constexpr int release_head_dim = 192;
constexpr int release_region_bits = 3;
constexpr int most_group_heads = 16;

/// For a few queries.
void attend_by_segment(const Queue& queue, const Attention& attention, Bf16* y);
constexpr int most_spread_segments = 33;

/// For windows.
void attend_to_windows(const Queue& queue, const Attention& attention, Bf16* y);

/// For the lists of many queries, in a history that starts at position 0 and is not too long.
void attend_in_sweeps(const Queue& queue, const Attention& attention, Bf16* y);
constexpr Index most_swept_regions = 1 << 18;

}  // namespace step5::cuda::kernels
