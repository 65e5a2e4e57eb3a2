// Judges a tap under each of the ways that its profile permits.
#pragma once

#include "conformance/profile/permitted.hpp"
#include "conformance/replay/judge.hpp"

namespace step5 {

struct Readings {
  Judgement judgement;                       ///< each row under the way that fits it best
  std::map<Index, PermittedVariant*> taken;  ///< by position; none for the profile as it stands

  const Variant* of(Index position) const;
  /// The rows that are read as this one is.
  Judgement alike(Index position) const;
};

/// The replay must be at the node.
Readings judge_permitted(Replay& replay, NodeId node, const Positions& rows,
                         std::vector<PermittedVariant>& permitted);

}  // namespace step5
