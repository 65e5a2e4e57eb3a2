// Joins what the rules give for one tap, and says at which positions its rows are.
#pragma once

#include "golden/import/plan.hpp"

namespace step5::dumps {

struct WholeTap {
  TensorSpec spec;
  std::vector<std::byte> bytes;
  std::vector<Index> positions;  ///< empty when it has all its rows, in order
  bool added_rounded_parts = false;
};

WholeTap make_tap(Dump& dump, const Config& config, Index tokens, TapId id,
                  const std::vector<Contribution>& parts);

}  // namespace step5::dumps
