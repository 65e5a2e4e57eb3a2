#pragma once

#include <array>
#include <string_view>

namespace step5 {

/// From best to worst.
enum class Verdict { exact, conformant, approximate, wrong };

inline std::string_view name_of(Verdict verdict) {
  constexpr std::array<std::string_view, 4> names{"exact", "conformant", "approximate", "wrong"};
  return names.at(static_cast<int>(verdict));
}

}  // namespace step5
