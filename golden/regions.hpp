// How the indexer's taps are laid out in a trace.
#pragma once

#include <algorithm>
#include <cstdint>

#include "ref_cpu/model/rows.hpp"

namespace step5 {

constexpr Index region_id_mask = 0xFFFFFF;

/// A word of `regions`: region | visible_tokens << 24, or −1.
inline std::int32_t pack_region(Index id, Index position, Index region_tokens) {
  if (id < 0) return -1;
  const Index visible = std::clamp<Index>(position + 1 - id * region_tokens, 0, region_tokens);
  return static_cast<std::int32_t>(id | visible << 24);
}

/// A pass scores the regions so far, its drafts' too. In a trace every row is as wide as the last.
inline Rows widened_scores(const Rows& scores, Index groups, Index regions) {
  Rows wide(scores.positions(), groups * regions);
  for (Index line = 0; line < scores.size() * groups; ++line) {
    const Index given = scores.width() / groups;
    std::ranges::copy(part(scores.values(), line, given).first(std::min(given, regions)),
                      part(wide.values(), line, regions).begin());
  }
  return wide;
}

}  // namespace step5
