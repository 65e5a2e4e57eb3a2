// What a port's own weights cost, apart from its arithmetic.
#pragma once

#include "conformance/profile/profile.hpp"
#include "conformance/report/report.hpp"
#include "conformance/weights/needs.hpp"

namespace step5 {

/// `original` is the same graph over the model's weights. Fills in the report's `weight_errors` and
/// each tap's `weight_error`.
void measure_weight_error(const Evidence& evidence, const Graph& original, const Demand& targets,
                          const WeightNeeds& needs, Report& report, const Profile& profile = {});

}  // namespace step5
