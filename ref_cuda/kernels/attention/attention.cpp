// Chooses among the kernels of paths.hpp.
#include <algorithm>

#include "ref_cpu/scalar/formulas.hpp"
#include "ref_cuda/kernels/attention/paths.hpp"

namespace step5::cuda::kernels {
namespace {

bool has_release_shape(const Attention& a) {
  return a.heads.dim == release_head_dim && a.heads.per_group() <= most_group_heads &&
         (a.regions == nullptr || a.region_bits == release_region_bits);
}

/// A sweep reads the whole history for a dozen queries, which pays until they list little of it.
bool sweeps_pay(const Attention& a) {
  constexpr Index fewest_rows = 64;
  constexpr Index most_regions_for_each_listed = 32;
  return a.first_key == 0 && a.rows.count >= fewest_rows &&
         (a.key_count >> a.region_bits) <=
             std::min(a.listed * most_regions_for_each_listed, most_swept_regions);
}

}  // namespace

void attend(const Queue& queue, const Attention& a, Bf16* y) {
  if (a.rows.count == 0) return;
  if (queue.hopper && has_release_shape(a) && a.rows.scattered == nullptr) {
    const bool few = a.rows.count * a.heads.groups < queue.multiprocessors;
    if (few && a.segments > 0 && a.segments <= most_spread_segments) {
      return attend_by_segment(queue, a, y);
    }
    if (!few && a.regions == nullptr) return attend_to_windows(queue, a, y);
    if (a.regions != nullptr && sweeps_pay(a)) return attend_in_sweeps(queue, a, y);
  }
  attend_generally(queue, a, y);
}

// Queries are spread over their segments only while they have fewer groups than the card has
// multiprocessors. A window need not start where a segment does.
Index attention_scratch_bytes(const Heads& heads, Index rows, Index keys_seen) {
  constexpr Index most_multiprocessors = 192;
  const Index segments = std::min(rows * heads.groups, most_multiprocessors) *
                         (ceil_div(keys_seen, segment_slots) + 1);
  return segments * std::max<Index>(heads.per_group(), most_group_heads) *
         most_partial_bytes(heads.dim);
}

}  // namespace step5::cuda::kernels
