#include "conformance/noise/rerunner.hpp"

#include <deque>

#include "conformance/noise/steps.hpp"
#include "conformance/oracle/choice.hpp"
#include "fixtures/draw.hpp"
#include "ref_cpu/checkpoint/overlay.hpp"

namespace step5::noise {
namespace {

std::uint32_t key_of(const Rerun& rerun, NodeId node) {
  if (rerun.manner.seed == 0) return 0;
  return static_cast<std::uint32_t>(random_bits(rerun.manner.seed, node)) | 1U;
}

Value after_edits(Workbench& bench, const oracle::Recipe& recipe, std::optional<Index> input,
                  const Value& x) {
  if (std::ranges::count(recipe.row_edits, input, &oracle::RowEdit::input) == 0) return x;
  Rows rows = edited(recipe, input, bench.download(x)).value();
  return x.is_on_host ? Workbench::keep(std::move(rows)) : bench.upload(rows);
}

const Positions& held_rows(const Rerun& rerun, NodeId node) {
  static const Positions none;
  const auto found = rerun.values.find(node);
  return found == rerun.values.end() ? none : found->second.positions;
}

}  // namespace

Edits Edits::with(const Edits& more) const {
  Edits all = *this;
  all.faults.insert(all.faults.end(), more.faults.begin(), more.faults.end());
  all.gains.insert(all.gains.end(), more.gains.begin(), more.gains.end());
  return all;
}

Rerun Rerun::child(const Edits& more) {
  return {Role::variant, manner, first, edits.with(more), this, more};
}

void Rerun::forget(NodeId node, const Positions& positions) {
  for (auto entry = done.lower_bound(node); entry != done.end(); ++entry) {
    entry->second = without(entry->second, positions);
    values[entry->first] = values[entry->first].select(entry->second);
  }
}

Positions contested(const Config& config, const oracle::Recipe& recipe, Positions positions) {
  if (!std::holds_alternative<oracle::ops::SelectRegions>(recipe.op)) return positions;
  // One fault keeps a region less, so the last row in which all would fit counts too.
  const Index first = config.indexer.topk * config.indexer.region;
  positions.erase(positions.begin(), std::ranges::lower_bound(positions, first));
  return positions;
}

/// One call of run(): backward to learn which rows are needed, and forward to compute them.
class Rerunner::Pass {
 public:
  Pass(Rerunner& owner, const Chooser& choose) : owner_(owner), choose_(choose) {}

  void want(Rerun* rerun, NodeId node, const Positions& positions) {
    auto plan = std::ranges::find(plans_, rerun, &RerunWork::rerun);
    if (plan == plans_.end()) {
      if (rerun->parent != nullptr) want(rerun->parent, node, {});
      plan = plans_.insert(plans_.end(), {rerun});
    }
    if (!positions.empty()) plan->rows[node] = united(plan->rows[node], positions);
  }

  void run(NodeId target) {
    NodeId earliest = target;
    // Parents come first in the list, so that they hear of their children's needs in time.
    for (Index i = std::ssize(plans_) - 1; i >= 0; --i) {
      plan_backward(plans_[i], target);
      if (!plans_[i].rows.empty()) earliest = std::min(earliest, plans_[i].rows.begin()->first);
    }
    for (NodeId node = earliest; node <= target; ++node) compute(node, target);
  }

 private:
  struct RerunWork {
    Rerun* rerun;
    Demand rows;
    std::map<NodeId, oracle::Recipe> edited;
  };

  const oracle::Recipe& recipe(RerunWork& plan, NodeId node) {
    if (!owner_.is_edited(plan.rerun->edits, node)) return owner_.graph()[node].recipe;
    if (!plan.edited.contains(node)) plan.edited[node] = owner_.recipe(*plan.rerun, node);
    return plan.edited.at(node);
  }

  bool differs_at(const Rerun& rerun, NodeId node) const {
    return node >= rerun.first &&
           (owner_.is_edited(rerun.added, node) || rerun.forced.contains(node));
  }

  /// The nodes at which a child may differ from its parent.
  std::set<NodeId> affected(const Rerun& rerun, NodeId target) const {
    std::set<NodeId> nodes;
    for (NodeId node = rerun.first; node <= target; ++node) {
      const auto is_affected = [&](NodeId input) { return nodes.contains(input); };
      if (differs_at(rerun, node) ||
          std::ranges::any_of(owner_.graph()[node].inputs, is_affected)) {
        nodes.insert(node);
      }
    }
    return nodes;
  }

  void plan_backward(RerunWork& plan, NodeId target) {
    Rerun& rerun = *plan.rerun;
    const std::set<NodeId> own =
        rerun.parent != nullptr ? affected(rerun, target) : std::set<NodeId>();
    Demand pending = std::exchange(plan.rows, {});
    while (!pending.empty()) {
      const auto latest = pending.extract(std::prev(pending.end()));
      const NodeId node = latest.key();
      if (rerun.parent != nullptr) want(rerun.parent, node, latest.mapped());
      const Positions missing = without(latest.mapped(), rerun.done[node]);
      if (missing.empty() || (rerun.parent != nullptr && !own.contains(node))) continue;
      plan.rows[node] = missing;
      for (Index i = 0; i < std::ssize(owner_.graph()[node].inputs); ++i) {
        const NodeId input = owner_.graph().input_of(node, recipe(plan, node), i);
        if (input == tokens_node) continue;
        const Positions hidden =
            without(owner_.needed(recipe(plan, node), i, missing), owner_.port_.usable(input));
        if (!hidden.empty()) pending[input] = united(pending[input], hidden);
      }
    }
  }

  /// Those of a child's rows whose inputs differ from its parent's.
  Positions touched(const Rerun& rerun, NodeId node, const Positions& rows) const {
    const Node& op = owner_.graph()[node];
    if (owner_.is_edited(rerun.added, node) && node >= rerun.first) return rows;
    Positions changed;
    if (const auto forced = rerun.forced.find(node); forced != rerun.forced.end()) {
      for (const auto& [position, members] : forced->second) changed.push_back(position);
    }
    for (Index i = 0; i < std::ssize(op.inputs); ++i) {
      const Positions& own = held_rows(rerun, op.inputs[i]);
      if (!own.empty() && op.reaches[i]) return rows;
      changed = united(changed, own);
    }
    return shared(rows, changed);
  }

  void compute(NodeId node, NodeId target) {
    std::vector<Step> steps;
    std::vector<Rerun*> reruns;
    for (RerunWork& plan : plans_) {
      const auto wanted = plan.rows.find(node);
      Rerun& rerun = *plan.rerun;
      if (wanted == plan.rows.end() || rerun.lacks_weight) continue;
      rerun.done[node] = united(rerun.done[node], wanted->second);
      const Positions rows =
          rerun.parent != nullptr ? touched(rerun, node, wanted->second) : wanted->second;
      if (rows.empty()) continue;
      steps.push_back(owner_.step(rerun, node, recipe(plan, node), rows));
      steps.back().feeds_choice = node != target;
      reruns.push_back(&rerun);
    }
    if (steps.empty()) return;
    const bool is_choice = owner_.graph()[node].recipe.is_choice();
    is_choice ? make_choices(node, reruns, steps) : take_steps(owner_.bench_, steps);

    for (std::size_t i = 0; i < steps.size(); ++i) {
      Rerun& rerun = *reruns[i];
      if (steps[i].lacks_weight && rerun.parent == nullptr) {
        throw MissingWeight("{} needs a weight that was not given", owner_.graph()[node].id.name());
      }
      rerun.lacks_weight = steps[i].lacks_weight;
      if (rerun.lacks_weight) continue;
      steps[i].result = after_edits(owner_.bench_, *steps[i].recipe, {}, steps[i].result);
      const bool may_be_idle = rerun.parent != nullptr && !is_choice && differs_at(rerun, node);
      rerun.values[node].merge(may_be_idle ? changed_rows(rerun, node, steps[i].result)
                                           : steps[i].result);
    }
  }

  /// Many edits change nothing in most rows, and the rest of the layer is then saved.
  Value changed_rows(const Rerun& rerun, NodeId node, const Value& ours) {
    Workbench& bench = owner_.bench_;
    if (ours.width == 0) return {};
    const Value sums = bench.blank(ours.positions, 2);
    const Value theirs = result(*rerun.parent, node, ours.positions);
    bench.run(
        fp32::Dots{.a = bench.parts(ours, ours.width), .b = bench.source(theirs), .y = sums.data()},
        ours.size());
    const Rows squares = bench.download(sums);
    Positions changed = ours.positions;
    std::erase_if(changed, [&](Index position) { return squares.at(position)[0] == 0; });
    return ours.select(changed);
  }

  void make_choices(NodeId node, const std::vector<Rerun*>& reruns, std::vector<Step>& steps) {
    std::vector<Ballot> ballots;
    for (std::size_t i = 0; i < steps.size(); ++i) {
      ballots.push_back({reruns[i], steps[i].recipe, owner_.bench_.download(steps[i].inputs[0])});
    }
    choose_(node, ballots);
    for (std::size_t i = 0; i < steps.size(); ++i) {
      if (std::holds_alternative<oracle::ops::TopExperts>(steps[i].recipe->op)) {
        steps[i].result = Workbench::keep(std::move(ballots[i].chosen));
        continue;
      }
      steps[i].result = owner_.bench_.upload(ballots[i].chosen);
      if (reruns[i]->parent != nullptr) continue;
      // Attention takes a null row for all regions.
      const Positions free = without(steps[i].positions, ballots[i].scores.positions());
      steps[i].result.merge(
          {free, std::vector<const float*>(free.size()), choice_width(*steps[i].recipe)});
    }
  }

  Rerunner& owner_;
  const Chooser& choose_;
  std::deque<RerunWork> plans_;
};

void Rerunner::run(NodeId target, const std::vector<Request>& requests, const Chooser& choose) {
  Pass pass(*this, choose);
  for (const auto& [rerun, positions] : requests) pass.want(rerun, target, positions);
  pass.run(target);
}

Value Rerunner::result(const Rerun& rerun, NodeId node, const Positions& positions) {
  const auto own = rerun.values.find(node);
  Value value = own != rerun.values.end() ? own->second.select(positions) : Value();
  if (rerun.parent != nullptr && value.size() < std::ssize(positions)) {
    value.merge(result(*rerun.parent, node, without(positions, value.positions)));
  }
  return value;
}

Value Rerunner::gather(const Rerun& rerun, NodeId node, const Positions& positions) {
  if (node == tokens_node) {
    Rows inputs = evidence_.trace().inputs_at(positions);
    return graph().model().config.is_tower() ? bench_.upload(inputs)
                                             : Workbench::keep(std::move(inputs));
  }
  const Positions given = shared(positions, port_.usable(node));
  if (given.empty()) return result(rerun, node, positions);
  Value value = port_.inputs(node, given, key_of(rerun, node));
  value.merge(result(rerun, node, without(positions, given)));
  return value;
}

Positions Rerunner::needed(const oracle::Recipe& recipe, Index input,
                           const Positions& positions) const {
  if (recipe.is_choice()) return contested(graph().model().config, recipe, positions);
  const auto* attention = std::get_if<oracle::ops::Attention>(&recipe.op);
  if (attention != nullptr && input == 3 && !attention->region) return {};
  return rows_needed(recipe, input, positions);
}

Step Rerunner::step(const Rerun& rerun, NodeId node, const oracle::Recipe& recipe,
                    const Positions& positions) {
  Step step{&recipe, graph()[node].id.tap, rerun.manner, key_of(rerun, node), positions};
  for (Index i = 0; i < std::ssize(graph()[node].inputs); ++i) {
    const Value input =
        gather(rerun, graph().input_of(node, recipe, i), needed(recipe, i, positions));
    step.inputs.push_back(after_edits(bench_, recipe, i, input));
  }
  for (const Gain& gain : rerun.edits.gains) {
    if (gain.node == node) step.inputs[gain.input] = scaled(rerun, gain, step.inputs[gain.input]);
  }
  return step;
}

Rows Rerunner::slot_factors(const Rerun& rerun, const Gain& gain, const Value& weights) {
  const NodeId choice = graph().find({graph()[gain.node].id.layer, Tap::router_ids});
  const Rows ids = bench_.download(gather(rerun, choice, weights.positions));
  Rows ranks = bench_.download(weights);
  if (gain.last == Gain::Last::by_score) {
    const auto& op = std::get<oracle::ops::TopExperts>(graph()[choice].recipe.op);
    const std::vector<float> bias = op.scoring.bias.floats();
    const Rows logits =
        bench_.download(gather(rerun, graph()[choice].inputs[0], weights.positions));
    for (Index row = 0; row < ids.size(); ++row) {
      const std::vector<float> affinities = affinities_of(op.scoring, logits[row]);
      std::ranges::transform(ids[row], ranks[row].begin(), [&](float id) {
        return affinities[static_cast<Index>(id)] + bias[static_cast<Index>(id)];
      });
    }
  }
  Rows factors(ids.positions(), ids.width());
  for (Index row = 0; row < ids.size(); ++row) {
    const Index last = std::ranges::min_element(ranks[row]) - ranks[row].begin();
    for (Index slot = 0; slot < ids.width(); ++slot) {
      const bool is_picked =
          gain.last ? slot == last : static_cast<Index>(ids[row][slot]) == gain.expert;
      factors[row][slot] = is_picked ? gain.factor : 1;
    }
  }
  return factors;
}

Value Rerunner::scaled(const Rerun& rerun, const Gain& gain, const Value& x) {
  const bool is_by_slot = gain.expert || gain.last;
  Rows factors({0}, gain.period);
  if (is_by_slot) {
    factors = slot_factors(rerun, gain, x);
  } else {
    std::ranges::fill(factors.values(), 1.0F);
    std::ranges::fill(factors[0].subspan(gain.first, gain.end - gain.first), gain.factor);
  }
  const Value by = bench_.upload(factors);
  Value y = bench_.blank(x.positions, x.width);
  bench_.run(fp32::ScaleColumns{bench_.source(x),
                                {by.data(), is_by_slot ? by.width : 0},
                                y.data(),
                                static_cast<int>(x.width),
                                static_cast<int>(by.width)},
             x.size());
  return y;
}

oracle::Recipe Rerunner::recipe(const Rerun& rerun, NodeId node) const {
  oracle::Recipe recipe = graph()[node].recipe;
  if (node < rerun.first) return recipe;
  for (const Variant* fault : rerun.edits.faults) {
    fault->apply(recipe, {graph().model(), graph()[node].id});
  }
  if (recipe.reads && !is_edited(rerun.edits, node)) recipe.reads.reset();
  return recipe;
}

Demand Rerunner::gaps_before(NodeId target, const Positions& positions) {
  return graph().gaps_before({{target, positions}}, [this](NodeId node) -> const Positions& {
    return port_.usable(node);
  });
}

bool Rerunner::is_edited(const Edits& edits, NodeId node) const {
  const auto edits_it = [&](const Variant* fault) {
    return evidence_.supposing(*fault, node).has_value();
  };
  return std::ranges::count(edits.gains, node, &Gain::node) > 0 ||
         std::ranges::any_of(edits.faults, edits_it);
}

}  // namespace step5::noise
