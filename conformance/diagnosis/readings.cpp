#include "conformance/diagnosis/readings.hpp"

#include "ref_cpu/checkpoint/overlay.hpp"

namespace step5 {
namespace {

/// A local fault must not look as if it were everywhere, so only a much better fit stands.
void take_if_better(PermittedVariant& way, Judgement other, Readings& readings) {
  if (2 * other.failing.size() > readings.judgement.failing.size()) return;
  for (const Index position : other.positions()) readings.taken[position] = &way;
  readings.judgement = std::move(other);
}

void take_rows(PermittedVariant* way, const Judgement& under_it, const Positions& rows,
               Readings& readings) {
  for (const Index position : rows) {
    readings.judgement.rows.at(position) = under_it.rows.at(position);
    readings.taken[position] = way;
  }
}

/// Rows that fail under every way are read as the nearest earlier row that passes, since a fault's
/// error drowns the difference. With no such row they take the way that fits them best.
void read_failing_rows(const std::vector<std::pair<PermittedVariant*, Judgement>>& tried,
                       Readings& readings) {
  Positions failing = readings.judgement.failing;
  for (const auto& [way, judgement] : tried) failing = shared(failing, judgement.failing);
  if (failing.empty()) return;
  const Positions passing = without(readings.judgement.positions(), failing);
  const auto earlier = std::ranges::lower_bound(passing, failing.front());
  double least = readings.judgement.total(failing).squared_error;
  for (const auto& [way, judgement] : tried) {
    const double error = judgement.total(failing).squared_error;
    if (earlier != passing.begin() ? readings.of(earlier[-1]) != &way->variant : error >= least)
      continue;
    least = error;
    take_rows(way, judgement, failing, readings);
  }
}

}  // namespace

const Variant* Readings::of(Index position) const {
  return taken.contains(position) ? &taken.at(position)->variant : nullptr;
}

Judgement Readings::alike(Index position) const {
  Judgement same = judgement;
  std::erase_if(same.rows, [&](const auto& row) { return of(row.first) != of(position); });
  same.failing = shared(same.failing, same.positions());
  return same;
}

Readings judge_permitted(Replay& replay, NodeId node, const Positions& rows,
                         std::vector<PermittedVariant>& permitted) {
  Readings readings{judge(replay, node, rows, {})};
  const Positions& failing = readings.judgement.failing;
  std::vector<std::pair<PermittedVariant*, Judgement>> tried;
  for (PermittedVariant& way : permitted) {
    if (failing.empty()) break;
    if (!replay.is_touched(node, replay.evidence().gaps_before(node, rows), way.variant)) continue;
    try {
      Judgement other = judge(replay, node, way.is_by_row ? failing : rows, {&way.variant});
      if (!way.is_by_row) {
        take_if_better(way, std::move(other), readings);
        continue;
      }
      take_rows(&way, other, without(failing, other.failing), readings);
      readings.judgement.failing = other.failing;
      tried.emplace_back(&way, std::move(other));
    } catch (const MissingWeight&) {
      continue;  // that way leads to an expert which the port did not give
    }
  }
  read_failing_rows(tried, readings);
  return readings;
}

}  // namespace step5
