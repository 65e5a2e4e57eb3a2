// Faults that no catalogue holds, because they are confined to some elements or positions.
#pragma once

#include "conformance/port/port.hpp"

namespace step5::port {

struct LocalFault {
  std::string_view name;
  TapId where;
  NodeOverride meddler;
};

/// One of each kind. The model needs an MoE layer, and the sequence at least 16 tokens.
std::vector<LocalFault> local_faults(const Graph& graph);

/// Moves one element by a tenth of its row's RMS, or to the next value of its type if that is more.
void nudge(Tap tap, std::span<float> row, Index column);

}  // namespace step5::port
