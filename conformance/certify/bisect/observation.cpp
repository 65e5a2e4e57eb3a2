#include "conformance/certify/bisect/observation.hpp"

#include <fmt/core.h>

#include "conformance/replay/rerun.hpp"
#include "ref_cpu/base/scratch.hpp"

namespace step5::certify {
namespace {

Finding first_other_bits(const TapResult& tap, const Model& model, const Trace& trace) {
  const Graph graph(model, std::ssize(trace.tokens()));
  const Evidence evidence(graph, trace);
  const NodeId node = graph.find(tap.id);
  Finding finding{.id = tap.id, .tap = tap.tap, .verdict = Verdict::conformant};
  finding.possible = {finding.verdict};
  for (const NodeId input : graph[node].inputs) {
    finding.replayed_from.push_back(input == tokens_node ? "tokens" : graph[input].id.name());
  }

  const auto compare = [&](NodeId /*node*/, const Rows& ours) {
    const Rows theirs = evidence.tap(node)->read(ours.positions());
    for (Index row = 0; row < ours.size(); ++row) {
      const auto [expected, found] = std::ranges::mismatch(ours[row], theirs[row]);
      if (expected == ours[row].end()) continue;
      finding.positions.push_back(ours.position(row));
      if (finding.positions.size() > 1) continue;
      finding.element = {expected - ours[row].begin()};
      finding.expected = *expected;
      finding.found = *found;
      finding.detail = fmt::format("element {} of the row: expected exactly {}, found {}",
                                   finding.element[0], *expected, *found);
    }
    return true;
  };
  rerun(
      evidence, {{node, evidence.known(node)}}, [](NodeId /*node*/) { return true; }, compare);
  if (finding.positions.empty()) finding.positions = evidence.known(node);
  return finding;
}

}  // namespace

const Positions& Observation::rows_of(TapId id) const {
  static const Positions none;
  return given.contains(id) ? given.at(id) : none;
}

std::set<TapId> Observation::gap_before(const Finding& failure) const {
  const Graph graph(model, length());
  const auto known = [&](NodeId node) -> const Positions& { return rows_of(graph[node].id); };
  std::set<TapId> gap;
  for (const auto& [node, rows] :
       graph.gaps_before({{graph.find(failure.id), {failure.positions.front()}}}, known)) {
    if (graph[node].id.tap != Tap::embed && !is_move(graph[node].id.tap))
      gap.insert(graph[node].id);
  }
  return gap;
}

std::optional<Finding> shortfall_of(const Report& report, Verdict required, const Model& model,
                                    const Trace& trace, const RowsByTap& given) {
  if (report.verdict <= required) return std::nullopt;
  if (report.first() != nullptr) return *report.first();
  const ScratchFolder folder;
  write_excerpt(trace, model.config, given, folder.path());
  return first_other_bits(*std::ranges::find(report.taps, report.verdict, &TapResult::verdict),
                          model, Trace(folder.path(), model.config));
}

}  // namespace step5::certify
