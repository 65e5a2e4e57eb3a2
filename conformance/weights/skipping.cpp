#include "conformance/weights/skipping.hpp"

#include "ref_cpu/base/error.hpp"

namespace step5 {

Demand without_skipped(const WeightNeeds& needs, Demand targets) {
  for (const auto& [node, rows] : needs.unchecked) {
    targets[node] = without(targets[node], rows);
    if (targets[node].empty()) targets.erase(node);
  }
  return targets;
}

void refuse_all_skipped(const WeightNeeds& needs, const Evidence& evidence) {
  const auto& [node, weight] = *needs.wanting.begin();
  throw InputError("{}: no tap has its weights, expected {} for {}; --list-weights names them all",
                   evidence.trace().path().string(), weight, evidence.tap(node)->name());
}

std::optional<Finding> non_finite_in(const Evidence& evidence, const Demand& rows) {
  for (const auto& [node, positions] : rows) {
    if (evidence.graph()[node].recipe.is_choice()) continue;
    for (const Index position : positions) {
      if (evidence.usable_rows(node, {position}).size() > 0) continue;
      return Finding{.id = evidence.graph()[node].id,
                     .tap = evidence.tap(node)->name(),
                     .possible = {Verdict::wrong},
                     .positions = {position},
                     .is_non_finite = true,
                     .expected = NAN,
                     .found = NAN,
                     .detail = "a value is not finite",
                     .replayed_from = {"nothing: a weight is missing"}};
    }
  }
  return std::nullopt;
}

void report_skipped(const WeightNeeds& needs, const Evidence& evidence, Report& report) {
  for (const auto& [node, rows] : needs.unchecked) {
    report.skipped.push_back({evidence.graph()[node].id, evidence.tap(node)->name(),
                              std::ssize(rows), needs.wanting.at(node)});
  }
  for (const NeededWeight& weight : needs.weights) {
    if (!weight.is_at_hand) report.missing_weights.push_back(weight.name());
  }
}

void insert_finding(const Finding& finding, Report& report) {
  report.findings.insert(std::ranges::lower_bound(report.findings, finding.id, {}, &Finding::id),
                         finding);
  auto tap = std::ranges::lower_bound(report.taps, finding.id, {}, &TapResult::id);
  if (tap == report.taps.end() || tap->id != finding.id)
    tap = report.taps.insert(tap, {finding.id, finding.tap});
  tap->verdict = report.verdict = Verdict::wrong;
}

}  // namespace step5
