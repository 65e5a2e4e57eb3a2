// Which weights a check reads, and which rows it must leave out for lack of them.
#pragma once

#include <set>

#include "conformance/replay/evidence.hpp"

namespace step5 {

/// A tensor, or one expert of a stack.
struct NeededWeight {
  std::string tensor;
  std::optional<Index> expert;
  NodeId first_use = 0;
  bool is_at_hand = true;

  /// As an overlay spells it.
  std::string name() const;
};

struct WeightNeeds {
  /// In the model's order. A stack is listed whole where its experts cannot be known yet, since
  /// `router_ids` is not in the trace and the weights that lead to it are missing.
  std::vector<NeededWeight> weights;
  Demand unchecked;                       ///< rows of the targets
  std::map<NodeId, std::string> wanting;  ///< for each of those, a weight that it lacks
};

/// Where `router_ids` is not in the trace, this replays the router and includes the runners-up that
/// a correct port could have taken.
WeightNeeds weight_needs(const Evidence& evidence, const Demand& targets);

/// The weights that an op reads, but for expert stacks.
std::vector<Weight> weights_of(const Op& op);

}  // namespace step5
