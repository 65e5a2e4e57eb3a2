#include "conformance/vectors/trial.hpp"

#include "fixtures/fixtures.hpp"
#include "ref_cpu/base/parallel.hpp"
#include "ref_cpu/checkpoint/parts.hpp"

namespace step5::vectors {
namespace {

using oracle::Estimates;
using oracle::Recipe;

/// The catalogue asks a model about a fault's surroundings. A case has none, so the release's
/// settings stand in.
Site site_of(const Step& step) {
  if (is_in_tower(step.tap)) {
    static const Model tower = tower_of(fixture_model("lean-vision"), 728);
    return {tower, {0, step.tap}};
  }
  static const Model model = fixture_model("lean");
  const bool full = !std::holds_alternative<SlidingAttention>(step.op);
  const auto& layers = model.config.layers;
  return {
      model,
      {std::ranges::find(layers, full, &LayerConfig::full_attention) - layers.begin(), step.tap}};
}

Estimates exact_estimates(const Rows& rows) {
  Estimates estimates(rows.positions(), rows.width());
  std::ranges::copy(rows.values(), estimates.values().begin());
  return estimates;
}

/// The oracle takes regions as [group, region], with 1 for a member.
Estimates membership(const Rows& lists, const SparseAttention& op) {
  const Index groups = op.heads.groups;
  const Index regions = lists.positions().back() / op.region + 1;
  Estimates mask(lists.positions(), groups * regions);
  for (Index line = 0; line < lists.size() * groups; ++line) {
    for (const float id : part(lists.values(), line, lists.width() / groups)) {
      if (id >= 0) part(mask.values(), line, regions)[static_cast<Index>(id)] = 1;
    }
  }
  return mask;
}

/// score_choice() stops at the first pair that is out of order. The widest pair says more.
RowScore score_contests(const oracle::Arithmetic& a, std::span<const oracle::Uncertain> input,
                        Index position, std::span<const float> found) {
  const std::vector<oracle::Contest> contests = contests_of(a, input, position);
  RowScore score = score_choice(a.recipe, position, contests, found);
  if (score.outside.empty() || score.flaw != RowScore::Flaw::none) return score;
  const oracle::Contest& contest = contests[score.worst.column];
  const oracle::Chosen taken = read_choice(a.recipe, position, found).value()[score.worst.column];
  const auto value = [&](Index id) { return contest.scores()[id].value; };
  const Index left_out = std::ranges::max(without(contest.winners(), taken), {}, value);
  const Index weakest = std::ranges::min(without(taken, contest.winners()), {}, value);
  score.worst = {score.worst.column, static_cast<double>(left_out), static_cast<double>(weakest),
                 value(left_out) - value(weakest)};
  return score;
}

}  // namespace

Recipe declared_recipe(const Task& task, const Step& step) {
  Recipe recipe = oracle::recipe_of(step.op, step.tap, task.tokens);
  task.profile.adapt(recipe, site_of(step));
  return recipe;
}

std::optional<Recipe> faulty_recipe(const Task& task, const Step& step, const Variant* fault) {
  if (fault == nullptr) return std::nullopt;
  Recipe recipe = declared_recipe(task, step);
  return fault->apply(recipe, site_of(step)) ? std::optional(recipe) : std::nullopt;
}

bool can_occur(const Task& task, const Variant& fault) {
  return std::ranges::any_of(task.steps, [&](const Step& step) {
    const std::optional<Recipe> recipe = faulty_recipe(task, step, &fault);
    const auto* attention = recipe ? std::get_if<oracle::ops::Attention>(&recipe->op) : nullptr;
    if (attention == nullptr) return recipe && !recipe->reads;
    if (attention->head_scales) return false;  // a weight that no kernel was given
    if (attention->region) return true;
    const Positions keys = oracle::rows_needed(*recipe, 1, task.positions());
    return std::ranges::includes(task.inputs[1].positions(), keys) &&
           std::ranges::includes(task.inputs[2].positions(), keys);
  });
}

std::vector<Estimates> oracle_inputs(const Task& task) {
  std::vector<Estimates> inputs(task.inputs.size());
  std::ranges::transform(task.inputs, inputs.begin(), exact_estimates);
  if (const auto* op = std::get_if<SparseAttention>(&task.steps.front().op)) {
    inputs.back() = membership(task.inputs.back(), *op);
  }
  return inputs;
}

Trial::Trial(const Task& task, Rows found, DType storage)
    : task_(task),
      inputs_(oracle_inputs(task)),
      found_(std::move(found)),
      storage_(oracle::format_of(storage)) {}

std::pair<Estimates, Recipe> Trial::predict(const Variant* fault,
                                            oracle::Tolerance tolerance) const {
  std::deque<Estimates> results;
  Recipe last;
  for (const Step& step : task_.steps) {
    const Recipe recipe = faulty_recipe(task_, step, fault).value_or(declared_recipe(task_, step));
    // Results that are only joined are judged as they stand, before their last rounding.
    const bool is_joined = std::holds_alternative<Join>(step.op);
    if (!results.empty() && step.reads.empty()) round_output({last, tolerance}, results.back());
    const oracle::Operands operands = task_.operands_of(step, inputs_, results);
    if (recipe.is_choice()) return {*operands.front(), recipe};
    results.push_back(oracle::evaluate({recipe, tolerance}, operands));
    if (!is_joined) last = recipe;
  }
  return {std::move(results.back()), std::move(last)};
}

Judgement Trial::compare(const Variant* fault, oracle::Tolerance tolerance) const {
  const std::pair<Estimates, Recipe> prediction = predict(fault, tolerance);
  const Recipe& recipe = prediction.second;
  const oracle::Arithmetic arithmetic{recipe, tolerance};
  std::vector<RowScore> scores(found_.size());
  parallel_for(found_.size(), [&](Index row) {
    const Index position = found_.position(row);
    const auto ideal = prediction.first.at(position);
    scores[row] = recipe.is_choice() ? score_contests(arithmetic, ideal, position, found_[row])
                                     : score_values(arithmetic, ideal, found_[row], storage_);
  });
  Judgement judgement;
  for (Index row = 0; row < found_.size(); ++row) {
    judgement.rows[found_.position(row)] = std::move(scores[row]);
  }
  find_failing(judgement);
  return judgement;
}

}  // namespace step5::vectors
