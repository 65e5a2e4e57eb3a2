#include <fmt/core.h>

#include "conformance/report/report.hpp"

namespace step5 {

std::vector<BlindSpot> blind_spots_of(const std::vector<FaultTrial>& trials) {
  std::vector<BlindSpot> spots;
  for (const FaultTrial& trial : trials) {
    if (trial.ruled_out || trial.ruled_out_across_gap) continue;
    if (trial.lacks_weight) {
      spots.push_back({trial.fault, "it reads a weight that was not given", {}});
    } else if (trial.too_costly) {
      spots.push_back({trial.fault, "it was not tried in rows with so long a history", {}});
    } else if ((trial.tries > 0 || trial.idle_across_gap) && !trial.behind_gap) {
      // To change nothing at one tap, such as the final norm, excuses no fault that a gap hides
      // elsewhere.
      spots.push_back(
          {trial.fault, "it changes nothing in the rows tried; add later or more rows", {}, true});
    } else {
      spots.push_back({trial.fault,
                       trial.behind_gap
                           ? "it lies behind a gap, and changes less there than noise does"
                           : "no tap that was checked depends on it",
                       trial.add});
    }
  }
  return spots;
}

void continue_trials(std::vector<FaultTrial>& trials, const std::vector<FaultTrial>& later) {
  for (const FaultTrial& next : later) {
    const auto trial = std::ranges::find(trials, next.fault, &FaultTrial::fault);
    if (trial == trials.end()) {
      trials.push_back(next);
      continue;
    }
    trial->ruled_out_across_gap |= next.ruled_out_across_gap;
    trial->idle_across_gap |= next.idle_across_gap;
    if (!trial->ruled_out) {
      trial->lacks_weight |= next.lacks_weight && trial->tries < FaultTrial::max_tries;
      trial->too_costly |= next.too_costly && trial->tries < FaultTrial::max_tries;
      trial->tries += next.tries;
      trial->ruled_out = next.ruled_out && trial->tries <= FaultTrial::max_tries;
      trial->behind_gap |= next.behind_gap;
    }
  }
}

WrongFunctions wrong_functions(const Report& report) {
  WrongFunctions count;
  for (const Fault* fault : report.applicable) {
    if (fault->verdict != Verdict::wrong || !report.blind_spots) continue;
    ++count.applicable;
    count.ruled_out +=
        std::ranges::count(*report.blind_spots, fault, &BlindSpot::fault) == 0 ? 1 : 0;
  }
  return count;
}

bool has_required_coverage(const Report& report) {
  const auto [ruled_out, applicable] = wrong_functions(report);
  return 100 * ruled_out >= report.required_coverage * applicable;
}

bool passes(const Report& report, Verdict required) {
  return report.verdict <= required && has_required_coverage(report);
}

std::string thin_coverage_text(const Report& report) {
  const auto [ruled_out, applicable] = wrong_functions(report);
  if (2 * ruled_out >= applicable && has_required_coverage(report)) return "";
  return fmt::format(
      "only {} of {} wrong functions ruled out{}", ruled_out, applicable,
      report.required_coverage > 0 ? fmt::format(" ({}% required)", report.required_coverage) : "");
}

void conclude(Report& report, const std::vector<FaultTrial>& trials) {
  if (!trials.empty() && report.verdict != Verdict::wrong) {
    report.blind_spots = blind_spots_of(trials);
    for (const FaultTrial& trial : trials) report.applicable.push_back(trial.fault);
  }

  const auto count = std::ranges::count_if(report.weight_errors, &WeightError::is_implausible);
  if (count == 0) return;
  report.warnings.push_back(
      fmt::format("{}{} differs from the model's by more than quantising explains",
                  std::ranges::find_if(report.weight_errors, &WeightError::is_implausible)->tensor,
                  count > 1 ? fmt::format(" (and {} more)", count - 1) : ""));
}

}  // namespace step5
