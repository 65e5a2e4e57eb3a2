#pragma once

#include <fmt/core.h>

#include <span>
#include <string>

#include "ref_cpu/base/index.hpp"

namespace step5 {

/// Such as "0-2, 91". Ranges past the first `most` become "...".
inline std::string as_ranges(std::span<const Index> ascending, Index most = INT64_MAX) {
  std::string text;
  for (std::size_t first = 0, last = 0; first < ascending.size(); first = ++last) {
    if (most-- == 0) return text + ", ...";
    while (last + 1 < ascending.size() && ascending[last + 1] == ascending[last] + 1) ++last;
    text += fmt::format("{}{}", text.empty() ? "" : ", ", ascending[first]);
    if (last > first) text += fmt::format("-{}", ascending[last]);
  }
  return text;
}

}  // namespace step5
