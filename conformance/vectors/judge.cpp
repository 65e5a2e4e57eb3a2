// From a comparison to a verdict and a cause, by the rules of `check`.
#include "conformance/vectors/trial.hpp"
#include "ref_cpu/vector/cpu.hpp"

namespace step5::vectors {
namespace {

using oracle::Tolerance;

/// Ties in a coarse quantiser widen its bounds, so passing them is not enough to be the cause.
bool explains(const Trial& trial, const Judgement& failure, const Variant& fault,
              Tolerance tolerance) {
  if (!can_occur(trial.task(), fault)) return false;
  const Judgement after = trial.compare(&fault, tolerance);
  const bool is_closer =
      after.total(failure.failing).squared_error <= failure.total(failure.failing).squared_error;
  return after.failing.empty() && (is_closer || tolerance == Tolerance::approximate);
}

/// The faults under which the whole output passes. The mildest comes first, then those in their
/// usual form. With `approximate` tolerance, only wrong functions are tried.
std::vector<const Fault*> faults_that_fit(const Trial& trial, const Judgement& failure,
                                          Tolerance tolerance) {
  std::vector<std::tuple<Verdict, bool, const Fault*>> fitting;
  for (const Fault& fault : catalogue()) {
    if (tolerance == Tolerance::approximate && fault.verdict != Verdict::wrong) continue;
    const auto variant = std::ranges::find_if(fault.variants, [&](const Variant& each) {
      return explains(trial, failure, each, tolerance);
    });
    if (variant == fault.variants.end()) continue;
    fitting.emplace_back(fault.verdict, variant != fault.variants.begin(), &fault);
  }
  std::ranges::sort(fitting);
  std::vector<const Fault*> faults(fitting.size());
  std::ranges::transform(fitting, faults.begin(), [](const auto& fit) { return std::get<2>(fit); });
  return faults;
}

bool has_flaw(const Judgement& failure, RowScore::Flaw flaw) {
  return std::ranges::any_of(failure.failing,
                             [&](Index p) { return failure.rows.at(p).flaw == flaw; });
}

/// Whether other roundings, and nothing else, could explain the failure.
bool could_be_rounding(const Trial& trial, const Judgement& failure) {
  return looks_like_rounding(failure, trial.task().tap() == Tap::attn_heads) &&
         trial.compare(nullptr, Tolerance::approximate).failing.empty();
}

void diagnose(const Trial& trial, const Judgement& failure, Result& result) {
  describe_failure(trial.task(), failure, result);
  result.verdict = Verdict::wrong;
  if (has_flaw(failure, RowScore::Flaw::not_finite)) return;
  std::vector<const Fault*> causes = faults_that_fit(trial, failure, Tolerance::conformant);
  if (!causes.empty()) {
    result.verdict = causes.front()->verdict;
  } else if (could_be_rounding(trial, failure)) {
    result.verdict = Verdict::approximate;
  } else {
    causes = faults_that_fit(trial, failure, Tolerance::approximate);
  }
  for (const Fault* cause : causes) result.causes.emplace_back(cause->id);
}

Result judge_output(const Case& problem, const Tensor& output, bool tries_exact) {
  const Task task = task_of(problem);
  Rows found = read_output(task, output, label_of(problem) + ": the output");
  Result result{.id = label_of(problem), .purpose = problem.purpose, .verdict = Verdict::exact};
  const auto same = [](float a, float b) { return a == b && std::isfinite(a); };
  if (tries_exact &&
      std::ranges::equal(task.run(cpu::evaluator()).values(), found.values(), same)) {
    return result;
  }

  const Trial trial(task, std::move(found), output.type);
  const Judgement judgement = trial.compare(nullptr, Tolerance::conformant);
  result.verdict = Verdict::conformant;
  result.relative_error = judgement.total().relative_error();
  if (!judgement.failing.empty()) diagnose(trial, judgement, result);
  return result;
}

}  // namespace

Result judge(const Case& problem, const Tensor& output) {
  return judge_output(problem, output, true);
}

Result judge(const Case& problem, std::span<const float> output) {
  return judge(problem, Tensor::of(DType::f32, {std::ssize(output)}, output));
}

Result judge(const Case& problem, std::span<const std::int32_t> output) {
  return judge(problem, Tensor::of({std::ssize(output)}, output));
}

Result judge_by_bounds(const Case& problem, const Tensor& output) {
  return judge_output(problem, output, false);
}

}  // namespace step5::vectors
