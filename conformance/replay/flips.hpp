// Works out the choices that a port made when the trace does not hold them.
#pragma once

#include "conformance/replay/judge.hpp"

namespace step5 {

/// For each failing row, searches the expert and region choices that are within their margins,
/// and keeps the score of one that passes. Where there are too many to try, the row's bounds allow
/// for all of them instead.
void follow_flips(Replay& replay, NodeId node, const Scenario& scenario, Judgement& judgement);

}  // namespace step5
