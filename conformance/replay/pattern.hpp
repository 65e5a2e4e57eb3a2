// Describes a failure: which element, which positions, heads, experts or columns.
#pragma once

#include "conformance/replay/judge.hpp"
#include "conformance/report/report.hpp"

namespace step5 {

/// A finding with everything but its verdict and causes.
Finding describe(Replay& replay, NodeId node, const Judgement& failure);
/// The same for rows that the oracle did not replay.
Finding describe(const Evidence& evidence, NodeId node, const Judgement& failure);

/// Whether the values have nothing to do with the expected ones.
bool is_unrelated(const Tally& tally);

}  // namespace step5
