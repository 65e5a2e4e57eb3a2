// Where the sources of the tower and of the prediction stages disagree, and either reading is
// conformant. A port does not declare these: they are read off its trace.
#pragma once

#include "conformance/faults/catalogue.hpp"

namespace step5 {

/// The default is the reference's reading.
struct Freedoms {
  bool keeps_fp32_angles = false;   ///< in the tower's RoPE
  bool rounds_before_bias = false;  ///< in the tower's products
  /// What each prediction stage adds to its positions; empty where the trace does not show it.
  std::map<Index, std::optional<Index>> stage_offsets;

  /// Says whether the recipe changed.
  bool apply(oracle::Recipe& recipe, TapId id) const;
};

}  // namespace step5
