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
  constexpr Index scanned_elements = Index{1} << 22;
  for (const auto& [node, positions] : rows) {
    const Node& op = evidence.graph()[node];
    if (op.recipe.is_choice()) continue;
    for (const Positions& block :
         in_blocks(positions, ceil_div(scanned_elements, op.row.width() + 1))) {
      const Rows stored = evidence.tap(node)->read(block);
      evidence.trace().release_pages();
      const Index at =
          std::ranges::find_if_not(stored.values(), is_finite) - stored.values().begin();
      if (at == std::ssize(stored.values())) continue;
      return Finding{.id = op.id,
                     .tap = evidence.tap(node)->name(),
                     .possible = {Verdict::wrong},
                     .positions = {block[at / stored.width()]},
                     .is_non_finite = true,
                     .expected = NAN,
                     .found = stored.values()[at],
                     .detail = "a value is not finite",
                     .replayed_from = {"nothing: the row was not replayed"}};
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
