// Replay in the project's own arithmetic, on the cpu back end.
#pragma once

#include "conformance/replay/evidence.hpp"

namespace step5 {

/// Computes each target's rows from the nearest earlier rows of the nodes that `trusts` accepts,
/// and shows them to `visit`, in order, until it returns false.
void rerun(const Evidence& evidence, const Demand& targets,
           const std::function<bool(NodeId)>& trusts,
           const std::function<bool(NodeId, const Rows&)>& visit);

/// The first target that is not finite and equal to the project's own arithmetic, or the graph's
/// size when all are.
NodeId first_inexact(const Evidence& evidence, const Demand& targets);

}  // namespace step5
