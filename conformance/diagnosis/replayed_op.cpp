#include "conformance/diagnosis/replayed_op.hpp"

namespace step5 {
namespace {

constexpr Index screening_rows = 4;
constexpr Index confirming_rows = 64;

// The keys and values that trying a fault may read, which take about 60 bytes each in the oracle.
constexpr Index affordable_history = Index{1} << 24;
/// For the first failing row, without which nothing can be tried.
constexpr Index longest_history = 4 * affordable_history;

Index values_per_token(const oracle::ops::Attention& op) {
  return 2 * op.heads.groups * op.heads.dim;
}

/// Some faults make sparse attention read its whole history, so its late rows are left out. Those
/// up to the first failing one always stay.
Positions early_enough(const oracle::Recipe& recipe, Positions rows, Index first_failing) {
  const auto* op = std::get_if<oracle::ops::Attention>(&recipe.op);
  if (op == nullptr || !op->region) return rows;
  const Index affordable = affordable_history / values_per_token(*op);
  std::erase_if(rows, [&](Index row) { return row > std::max(affordable, first_failing); });
  return rows;
}

}  // namespace

KnownOp::Witnesses ReplayedOp::witnesses_among(const Positions& failing) const {
  const Graph& graph = evidence_.graph();
  Positions usable = with_inputs(failing);
  Positions others;
  const bool across_gap = usable.empty();
  if (across_gap) {
    // A row that has come unobserved through closed layers would carry the fault from there too.
    usable = failing;
    for (const auto& [gap, positions] : evidence_.gaps_before(node_, failing)) {
      const bool is_closed =
          !replay_.is_open_to_scenarios(gap) && role_of(graph[gap].id.tap) == Tap::out;
      if (is_closed) usable = without(usable, positions);
    }
    others = evidence_.checkable(node_);
  } else {
    usable = early_enough(graph[node_].recipe, usable, usable.front());
    others = early_enough(graph[node_].recipe, evidence_.rows_with_inputs(node_), usable.front());
  }
  const Positions few = sample(usable, screening_rows);
  const Positions more = united(few, sample(usable, confirming_rows));
  return {few, more, united(more, sample(others, confirming_rows / 2)), across_gap};
}

KnownOp::Chance ReplayedOp::chance_of(const Variant& fault, const Witnesses& witnesses) const {
  const Demand gaps =
      witnesses.across_gap ? evidence_.gaps_before(node_, witnesses.failing) : Demand();
  if (!replay_.is_touched(node_, gaps, fault)) return Chance::none;
  const oracle::Recipe edited = recipe_with(fault);
  const auto* op = std::get_if<oracle::ops::Attention>(&edited.op);
  const bool reads_too_much = op != nullptr && !op->region && !op->window &&
                              witnesses.failing.front() * values_per_token(*op) > longest_history;
  return reads_too_much ? Chance::too_costly : Chance::worth_trying;
}

Judgement ReplayedOp::compare(const Positions& rows, const Variant* fault,
                              oracle::Tolerance tolerance) const {
  const bool doubts_choices = fault == nullptr && tolerance == oracle::Tolerance::approximate;
  const std::optional<Variant> all = supposing(fault);
  return judge(replay_, node_, rows, {all ? &*all : nullptr, tolerance, doubts_choices});
}

oracle::Estimates ReplayedOp::predict(const Positions& rows, const Variant* fault,
                                      oracle::Tolerance tolerance) const {
  const std::optional<Variant> all = supposing(fault);
  return replay_.predict(node_, rows, {all ? &*all : nullptr, tolerance});
}

oracle::Recipe ReplayedOp::recipe_with(const Variant& fault) const {
  const std::optional<Variant> all = supposing(&fault);
  return replay_.recipe(node_, {&*all});
}

std::optional<Variant> ReplayedOp::supposing(const Variant* fault) const {
  std::vector variants{reading_, fault};
  std::erase(variants, nullptr);
  return variants.empty() ? std::nullopt : std::optional(together(variants));
}

std::optional<Rows> ReplayedOp::experts(const Positions& rows) const {
  const Node& node = evidence_.graph()[node_];
  if (!node.row.by_slot && node.id.tap != Tap::routed_out) return {};
  const TraceTap* ids = evidence_.trace().find({node.id.layer, Tap::router_ids});
  if (ids == nullptr || !std::ranges::includes(ids->positions(), rows)) return {};
  return ids->read(rows);
}

}  // namespace step5
