#include "conformance/replay/replay.hpp"

namespace step5 {
namespace {

using oracle::Contest;
using oracle::Estimates;
using oracle::Tolerance;

/// Estimates held at one time, beside the residual and the caches: about 400 MB.
constexpr Index working_elements = Index{1} << 24;

/// Whether other layers or other positions read the tap.
bool is_carried(Tap tap) { return is_residual(tap) || is_history(tap); }

/// Drops the keys that no query may see. `mask` has a part for each group.
void keep_visible(Positions& keys, const oracle::ops::Attention& op, const Estimates& mask) {
  const Index regions = mask.width() / op.heads.groups;
  std::vector<bool> is_visible(regions);
  const std::span<const oracle::Uncertain> seen = mask.values();
  for (Index i = 0; i < std::ssize(seen); ++i) {
    if (seen[i].value != 0 || seen[i].variance != 0) is_visible[i % regions] = true;
  }
  std::erase_if(keys, [&](Index key) { return !is_visible[key / *op.region]; });
}

}  // namespace

/// Fills gaps under one scenario. What the scenario cannot affect comes from the baseline.
class Replay::Pass {
 public:
  explicit Pass(const Replay& replay) : replay_(replay), graph_(replay.evidence_.graph()) {}

  Pass(const Replay& replay, const Scenario& scenario, NodeId target) : Pass(replay) {
    scenario_ = scenario;
    for (NodeId node = replay.first_open_; node < target; ++node) {
      const auto forced = scenario.overrides.lower_bound({node, 0, 0});
      if (scenario.tolerance != Tolerance::conformant ||
          (scenario.fault != nullptr && replay.evidence_.supposing(*scenario.fault, node)) ||
          (scenario.doubts_all_choices && graph_[node].recipe.is_choice()) ||
          (forced != scenario.overrides.end() && forced->first.node == node) ||
          std::ranges::any_of(graph_[node].inputs, [&](NodeId in) { return is_affected(in); })) {
        affected_.insert(node);
      }
    }
  }

  Estimates compute(NodeId node, const Positions& positions) {
    const oracle::Recipe recipe = replay_.recipe(node, scenario_);
    if (recipe.is_choice()) return choose(node, recipe, positions);
    const std::vector<Estimates> inputs = inputs_of(node, recipe, positions);
    oracle::Operands operands;
    for (const Estimates& input : inputs) operands.push_back(&input);
    return oracle::evaluate({recipe, scenario_.tolerance, replay_.projector_}, operands);
  }

  std::vector<Estimates> inputs_of(NodeId node, const oracle::Recipe& recipe,
                                   const Positions& positions) {
    std::vector<Estimates> inputs(graph_[node].inputs.size());
    const auto* attention = std::get_if<oracle::ops::Attention>(&recipe.op);
    for (Index i = std::ssize(inputs) - 1; i >= 0; --i) {  // the regions before the history
      Positions wanted = rows_needed(recipe, i, positions);
      if (attention != nullptr && attention->region && graph_[node].reaches[i]) {
        keep_visible(wanted, *attention, inputs.back());
      }
      inputs[i] = rows(graph_.input_of(node, recipe, i), wanted);
    }
    return inputs;
  }

  std::vector<std::vector<Contest>> contests(NodeId node, const Positions& positions) {
    const oracle::Recipe recipe = replay_.recipe(node, scenario_);
    const Estimates scores = rows(graph_[node].inputs.front(), positions);
    std::vector<std::vector<Contest>> result;
    for (const Index position : positions) {
      result.push_back(contests_of({recipe, scenario_.tolerance}, scores.at(position), position));
    }
    return result;
  }

  /// Makes sure that the node's gap rows at `positions` are held.
  const Estimates& fill(NodeId node, const Positions& positions) {
    const Positions missing = without(positions, filled[node].positions());
    if (!missing.empty()) {
      Estimates fresh = compute(node, missing);
      const oracle::Recipe recipe = replay_.recipe(node, scenario_);
      if (!recipe.is_choice()) round_output({recipe, scenario_.tolerance}, fresh);
      filled[node].merge(fresh);
    }
    return filled[node];
  }

  std::map<NodeId, Estimates> filled;

 private:
  bool is_affected(NodeId node) const { return affected_.contains(node); }

  Estimates rows(NodeId node, const Positions& wanted) {
    if (node == tokens_node) return replay_.evidence_.tokens_at<oracle::Uncertain>(wanted);
    const bool is_blurred = is_affected(node) && scenario_.fault != nullptr &&
                            replay_.evidence_.outruns_storage(node, *scenario_.fault);
    Estimates result = is_blurred ? Estimates() : replay_.evidence_.usable_rows(node, wanted);
    const Positions gap = without(wanted, result.positions());
    if (gap.empty()) return result;
    Estimates made = (is_affected(node) ? *this : *replay_.baseline_).fill(node, gap).select(gap);
    made.merge(result);
    return made;
  }

  Estimates choose(NodeId node, const oracle::Recipe& recipe, const Positions& positions) {
    const auto all = contests(node, positions);
    return oracle::for_each_row(positions, choice_width(recipe), [&](Index row, auto result) {
      const Index position = positions[row];
      const bool doubted =
          scenario_.doubts_all_choices || !replay_.evidence_.reveals_choice(node, position);
      for (Index i = 0; i < std::ssize(all[row]); ++i) {
        const auto forced = scenario_.overrides.find({node, position, i});
        write_choice(recipe, position, i,
                     forced != scenario_.overrides.end() ? forced->second : all[row][i].winners(),
                     doubted ? all[row][i].doubts() : std::vector<double>(), result);
      }
    });
  }

  const Replay& replay_;
  const Graph& graph_;
  Scenario scenario_;
  std::set<NodeId> affected_;
};

Replay::Replay(const Evidence& evidence, const Demand& targets, oracle::Projector projector)
    : evidence_(evidence),
      projector_(std::move(projector)),
      baseline_(std::make_unique<Pass>(*this)) {
  expect(targets);
}

Replay::~Replay() = default;

void Replay::expect(const Demand& targets) {
  for (const auto& [node, rows] : evidence_.gaps_before(targets)) {
    if (is_carried(evidence_.graph()[node].id.tap)) plan_[node] = united(plan_[node], rows);
  }
}

void Replay::advance_to(NodeId node) {
  const Graph& graph = evidence_.graph();
  const auto let_go_before = [&](NodeId current) {
    const Index oldest = graph[current].depth - 1;
    if (graph[first_open_].depth < oldest) graph.model().source->release_pages();
    while (graph[first_open_].depth < oldest) ++first_open_;
    baseline_->filled.erase(baseline_->filled.begin(),
                            baseline_->filled.lower_bound(graph.residual_before(first_open_)));
    evidence_.trace().release_pages();
  };
  while (!plan_.empty() && plan_.begin()->first < node) {
    const auto gap = plan_.extract(plan_.begin());
    let_go_before(gap.key());
    for (const Positions& block : in_blocks(gap.mapped(), block_rows(gap.key()))) {
      baseline_->fill(gap.key(), block);
      trim_baseline();
    }
  }
  let_go_before(node);
}

void Replay::trim_baseline() {
  const auto is_transient = [&](const auto& entry) {
    return !is_carried(evidence_.graph()[entry.first].id.tap);
  };
  Index held = 0;
  for (const auto& entry : baseline_->filled) {
    held += is_transient(entry) ? std::ssize(entry.second.values()) : 0;
  }
  if (held > working_elements) std::erase_if(baseline_->filled, is_transient);
}

bool Replay::is_touched(NodeId node, const Demand& gaps, const Variant& fault) const {
  const Graph& graph = evidence_.graph();
  const auto is_edited = [&](NodeId each) {
    return is_open_to_scenarios(each) && evidence_.supposing(fault, each).has_value();
  };
  const auto touches_input = [&](NodeId input) {
    return evidence_.outruns_storage(input, fault) ||
           (input != tokens_node && is_move(graph[input].id.tap) && is_touched(input, {}, fault));
  };
  return is_edited(node) || std::ranges::any_of(gaps, is_edited, &Demand::value_type::first) ||
         std::ranges::any_of(graph[node].inputs, touches_input);
}

Index Replay::block_rows(NodeId node) const {
  const Graph& graph = evidence_.graph();
  Index width = 0;
  for (NodeId each = node; each >= 0 && graph[each].id.layer == graph[node].id.layer; --each) {
    width += graph[each].row.width();
  }
  return ceil_div(working_elements, width);
}

oracle::Recipe Replay::recipe(NodeId node, const Scenario& scenario) const {
  const Graph& graph = evidence_.graph();
  if (scenario.fault == nullptr) return graph[node].recipe;
  return evidence_.supposing(*scenario.fault, node).value_or(graph[node].recipe);
}

Estimates Replay::predict(NodeId node, const Positions& positions, const Scenario& scenario) {
  trim_baseline();
  return Pass(*this, scenario, node).compute(node, positions);
}

std::vector<Estimates> Replay::inputs(NodeId node, const Positions& positions) {
  return Pass(*this, {}, node).inputs_of(node, recipe(node, {}), positions);
}

std::vector<std::vector<Contest>> Replay::contests(NodeId node, const Positions& positions,
                                                   const Scenario& scenario) {
  trim_baseline();
  return Pass(*this, scenario, node).contests(node, positions);
}

}  // namespace step5
