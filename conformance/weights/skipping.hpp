// The rows that a check leaves out for lack of a weight.
#pragma once

#include "conformance/report/report.hpp"
#include "conformance/weights/needs.hpp"

namespace step5 {

/// The targets that are left.
Demand without_skipped(const WeightNeeds& needs, Demand targets);

/// An InputError that says what the first target lacks.
[[noreturn]] void refuse_all_skipped(const WeightNeeds& needs, const Evidence& evidence);

void report_skipped(const WeightNeeds& needs, const Evidence& evidence, Report& report);

/// It takes no weight to see a NaN.
std::optional<Finding> non_finite_in(const Evidence& evidence, const Demand& rows);

/// Puts such a finding in its place among those of the rows that were judged.
void insert_finding(const Finding& finding, Report& report);

}  // namespace step5
