#include <fmt/core.h>

#include "conformance/replay/coverage.hpp"

namespace step5 {

void conclude(Report& report, const std::vector<FaultTrial>& trials) {
  if (!trials.empty() && report.verdict != Verdict::wrong)
    report.blind_spots = blind_spots_of(trials);

  const auto count = std::ranges::count_if(report.weight_errors, &WeightError::is_implausible);
  if (count == 0) return;
  report.warnings.push_back(
      fmt::format("{}{} differs from the model's by more than quantising explains; the verdict "
                  "covers the port's "
                  "arithmetic, not its conversion of weights",
                  std::ranges::find_if(report.weight_errors, &WeightError::is_implausible)->tensor,
                  count > 1 ? fmt::format(" (and {} more)", count - 1) : ""));
}

}  // namespace step5
