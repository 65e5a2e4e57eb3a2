// The packed form of `regions`: each word is region | visible_tokens << 24, or −1.
#pragma once

#include <algorithm>
#include <cstdint>

#include "ref_cpu/base/index.hpp"

namespace step5 {

constexpr Index region_id_mask = 0xFFFFFF;

inline std::int32_t pack_region(Index id, Index position, Index region_tokens) {
  if (id < 0) return -1;
  const Index visible = std::clamp<Index>(position + 1 - id * region_tokens, 0, region_tokens);
  return static_cast<std::int32_t>(id | visible << 24);
}

}  // namespace step5
