// Reads a pickle as data. Nothing in it is looked up or called: a call is only written down.
#pragma once

#include <string>
#include <vector>

#include "ref_cpu/base/index.hpp"

namespace step5::dumps {

constexpr Index most_pickled_values = 1 << 21;
constexpr std::size_t most_pickled_name_bytes = 1024;

struct PickledValue {
  enum class Kind { other, integer, text, global, list, dict, persistent, call };

  Kind kind = Kind::other;
  Index number = 0;
  std::string text;  ///< of a global: its module, a space, and its name
  /// Places among the pickle's values. A dict has keys and values in turn. A call has what is
  /// called and its arguments, and then whatever was put into its result.
  std::vector<Index> items;
};

struct Pickle {
  std::vector<PickledValue> values;
  Index root = 0;
};

/// Protocols 2 to 4. An InputError that starts with `origin` for anything else.
Pickle read_pickle(std::string_view bytes, const std::string& origin);

}  // namespace step5::dumps
