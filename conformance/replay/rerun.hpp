// Replay in the project's own arithmetic.
#pragma once

#include "conformance/replay/evidence.hpp"
#include "ref_cpu/model/host_engine.hpp"

namespace step5 {

/// Computes each target's rows from the nearest earlier rows of the nodes that `trusts` accepts,
/// and shows them to `visit`, in order, until it returns false. An empty `evaluator` stands for the
/// cpu back end.
void rerun(const Evidence& evidence, const Demand& targets,
           const std::function<bool(NodeId)>& trusts,
           const std::function<bool(NodeId, const Rows&)>& visit, const Evaluator& evaluator = {});

/// The first target that is not finite and equal to the project's own arithmetic, or the graph's
/// size when all are.
NodeId first_inexact(const Evidence& evidence, const Demand& targets,
                     const Evaluator& evaluator = {});

}  // namespace step5
