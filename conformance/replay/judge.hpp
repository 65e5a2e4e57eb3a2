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

/// Rows fail on their own, or together when the rest of the tap is too far off as a whole.
void find_failing(Judgement& judgement);

/// False for a failure that no change of precision gives, whatever its size. A gap or a softmax
/// `magnifies` some errors more than others, so there imprecision can look local in a few rows.
bool looks_like_rounding(const Judgement& failure, bool magnifies);

/// Takes every hidden choice as the oracle makes it, or as the scenario says.
Judgement compare(Replay& replay, NodeId node, const Positions& positions,
                  const Scenario& scenario);

/// Also tries the other choices that a correct port could have made, before failing a row.
Judgement judge(Replay& replay, NodeId node, const Positions& positions, const Scenario& scenario);

}  // namespace step5
