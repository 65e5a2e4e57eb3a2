// Separates each layer's own error from what it inherited.
#pragma once

#include "conformance/replay/rerun.hpp"
#include "conformance/report/report.hpp"

namespace step5 {

/// One entry for each layer whose `out` is among the targets. It runs the whole reference twice:
/// from the tokens, and layer by layer from the port's own layer outputs.
std::vector<LayerDrift> measure_drift(const Evidence& evidence, const Demand& targets,
                                      const Evaluator& evaluator = {});

}  // namespace step5
