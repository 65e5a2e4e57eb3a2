#pragma once

#include <string>
#include <string_view>

namespace step5 {

/// `region_ids` is the tap `regions` in a plainer form. Renames it, and tells whether it did.
inline bool resolve_region_alias(std::string& name) {
  constexpr std::string_view alias = "region_ids";
  if (!name.ends_with(alias)) return false;
  name.replace(name.size() - alias.size(), alias.size(), "regions");
  return true;
}

}  // namespace step5
