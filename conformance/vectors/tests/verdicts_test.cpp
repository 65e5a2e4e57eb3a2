// The cases against the simulated port's kernels, with and without the catalogue's faults.
#include <catch2/catch.hpp>

#include "conformance/port/kernels.hpp"
#include "conformance/vectors/trial.hpp"

namespace step5::vectors {
namespace {

using oracle::Estimates;

const std::vector<std::string> every_op{"all", "rope-table", "nvfp4-*", "mtp-*", "vision-*"};

Rows centres_of(const Estimates& estimates) {
  Rows rows(estimates.positions(), estimates.width());
  std::ranges::transform(estimates.values(), rows.values().begin(), &oracle::Uncertain::value);
  return rows;
}

Tensor chosen_ids(const Task& task, const oracle::Recipe& recipe, const Rows& scores) {
  std::vector<std::int32_t> ids;
  for (Index row = 0; row < scores.size(); ++row) {
    const std::vector<oracle::Uncertain> exact(scores[row].begin(), scores[row].end());
    for (const oracle::Contest& contest : contests_of({recipe}, exact, scores.position(row))) {
      const std::size_t end = ids.size() + task.row.back();
      ids.insert(ids.end(), contest.winners().rbegin(), contest.winners().rend());
      ids.resize(end, -1);
    }
  }
  return Tensor::of(task.output_shape(), ids);
}

/// Long sums in the style's FP32, and everything else in FP64.
Tensor simulated(const Case& problem, const port::Style& style, const Variant* fault = nullptr) {
  const Task task = task_of(problem);
  std::vector<Rows> given;
  for (const Estimates& each : oracle_inputs(task)) given.push_back(centres_of(each));
  std::deque<Rows> results;
  for (const Step& step : task.steps) {
    const oracle::Recipe recipe = faulty_recipe(task, step, fault)
                                      .value_or(oracle::recipe_of(step.op, step.tap, task.tokens));
    const Inputs inputs = task.operands_of(step, given, results);
    if (recipe.is_choice()) return chosen_ids(task, recipe, *inputs.front());
    const auto compute = [&]<class Known>(const Known& op) {
      if constexpr (std::is_invocable_v<port::Kernels, Known, Inputs>) {
        return port::Kernels{style, recipe}.with_edits(op, inputs);
      } else {
        std::deque<Estimates> estimates;
        oracle::Operands operands;
        for (const Rows* rows : inputs) {
          operands.push_back(&estimates.emplace_back(rows->positions(), rows->width()));
          std::ranges::copy(rows->values(), estimates.back().values().begin());
        }
        return centres_of(oracle::evaluate({recipe}, operands));
      }
    };
    results.push_back(std::visit(compute, recipe.op));
    for (float& x : results.back().values())
      x = static_cast<float>(recipe.actual_output().round(x));
  }
  return Tensor::of(DType::f32, task.output_shape(), results.back().values());
}

void check_correct_kernels(Selection selection, Seed seeds) {
  for (selection.seed = 1; selection.seed <= seeds; ++selection.seed) {
    const port::Style style = port::random_style(selection.seed);
    for (const std::string& id : case_ids(selection)) {
      const Case problem = make_case(id, selection);
      for (const Tensor& output : {expected_output(problem), simulated(problem, style)}) {
        const Result result = judge_by_bounds(problem, output);
        INFO("seed " << selection.seed << ", " << style.describe() << "\n" << result);
        CHECK(result.verdict == Verdict::conformant);
      }
    }
  }
}

/// Whether some small case fails with the fault's verdict, and has it among the causes.
bool is_named(const Fault& fault, const std::vector<Case>& cases) {
  return std::ranges::any_of(fault.variants, [&](const Variant& variant) {
    return std::ranges::any_of(cases, [&](const Case& problem) {
      const Task task = task_of(problem);
      if (!can_occur(task, variant)) return false;
      const Result result = judge(problem, simulated(problem, {}, &variant));
      return result.verdict == fault.verdict && std::ranges::count(result.causes, fault.id) == 1;
    });
  });
}

}  // namespace

TEST_CASE("the reference and a foreign port are within the bounds on the small cases") {
  check_correct_kernels({.patterns = every_op, .size = "small"}, 3);
}

TEST_CASE("and for many seeds, and on the real cases", "[.slow]") {
  check_correct_kernels({.patterns = every_op, .size = "small"}, 40);
  check_correct_kernels({.patterns = every_op, .size = "real"}, 4);
}

TEST_CASE("the small cases name each catalogued fault that one kernel can have") {
  std::vector<Case> cases;
  for (const std::string& id : case_ids({.patterns = every_op, .size = "small"}))
    cases.push_back(make_case(id));
  // These lie in how weights are loaded, or in how ops are wired together.
  const std::set<std::string_view> beyond_one_kernel{
      "index-weights-fp32", "attn-scale-ssmax",     "shared-scaled",
      "shared-add-bf16",    "attn-scale-ssmax-log", "nvfp4-gate-scale-for-up",
      "shared-per-rank",    "mtp-token-shift",      "mtp-first-row-zeroed",
      "mtp-hidden-normed",  "mtp-state-normed",     "mtp-state-from-main",
      "mtp-lm-head",        "vision-patch-order",   "vision-residual-fp32"};
  for (const Fault& fault : catalogue()) {
    INFO(fault.id);
    CHECK(is_named(fault, cases) != beyond_one_kernel.contains(fault.id));
  }
}

}  // namespace step5::vectors
