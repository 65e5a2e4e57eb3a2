// Compares a tap with its replay under one scenario, following the port through close choices.
#pragma once

#include "conformance/replay/replay.hpp"
#include "conformance/replay/score.hpp"

namespace step5 {

struct Judgement {
  std::map<Index, RowScore> rows;
  Positions failing;

  Positions positions() const;
  Tally total(const Positions& positions) const;
  Tally total() const;
};

/// Takes every hidden choice as the oracle makes it, or as the scenario says.
Judgement compare(Replay& replay, NodeId node, const Positions& positions,
                  const Scenario& scenario);

/// Also tries the other choices that a correct port could have made, before failing a row.
Judgement judge(Replay& replay, NodeId node, const Positions& positions, const Scenario& scenario);

}  // namespace step5
