// From a kernel's output to a verdict and a cause, by the rules of `check`.
#include <fmt/core.h>

#include "conformance/diagnosis/known_inputs.hpp"
#include "conformance/profile/permitted.hpp"
#include "conformance/vectors/trial.hpp"
#include "ref_cpu/vector/cpu.hpp"

namespace step5::vectors {
namespace {

using oracle::Tolerance;

/// Its rows are computed all at once, so every row is a witness.
class KernelOp : public KnownOp {
 public:
  KernelOp(const Trial& trial, Positions rows) : trial_(trial), rows_(std::move(rows)) {}

  Tap tap() const override { return trial_.task().tap(); }
  oracle::Recipe recipe() const override {
    return declared_recipe(trial_.task(), trial_.task().steps.back());
  }
  oracle::Recipe recipe_with(const Variant& fault) const override {
    return faulty_recipe(trial_.task(), trial_.task().steps.back(), &fault).value_or(recipe());
  }
  Positions with_inputs(const Positions& rows) const override { return rows; }
  Witnesses witnesses_among(const Positions& failing) const override {
    return {{}, failing, rows_};
  }
  Chance chance_of(const Variant& fault, const Witnesses& /*witnesses*/) const override {
    return can_occur(trial_.task(), fault) ? Chance::worth_trying : Chance::none;
  }
  Judgement compare(const Positions& /*rows*/, const Variant* fault,
                    Tolerance tolerance) const override {
    return trial_.compare(fault, tolerance);
  }

  Shape shape() const override { return trial_.task().row; }
  Rows found(const Positions& rows) const override { return trial_.found().select(rows); }
  oracle::Estimates predict(const Positions& rows, const Variant* fault,
                            Tolerance tolerance) const override {
    return trial_.predict(fault, tolerance).first.select(rows);
  }
  std::vector<oracle::Estimates> inputs(const Positions& /*rows*/) const override {
    return oracle_inputs(trial_.task());
  }
  std::optional<Rows> experts(const Positions& rows) const override {
    if (!std::holds_alternative<oracle::ops::ExpertLinear>(recipe().op)) return {};
    return trial_.task().inputs[1].select(rows);
  }

 private:
  const Trial& trial_;
  Positions rows_;
};

/// A stored value stands for all that round to it, so a narrower type would hide a kernel's error.
void note_narrow_storage(const Task& task, DType stored, Result& result) {
  if (!is_float(stored)) return;
  const std::map<Tap, oracle::Format>& declared = task.profile.tap_types;
  const oracle::Format own = declared.contains(task.tap()) ? declared.at(task.tap())
                                                           : oracle::format_of(type_of(task.tap()));
  if (oracle::format_of(stored).digits >= own.digits) return;
  result.verdict = Verdict::approximate;
  result.detail = fmt::format("the output is stored as {}, which is narrower than the op's {}",
                              name_of(stored), name_of(type_of(own)));
}

/// An op of the tower depends on at most one of its freedoms.
void take_nearer_freedoms(Task& task, const Trial& trial, Judgement& judgement, Result& result) {
  task.profile.freedoms = {.keeps_fp32_angles = true, .rounds_before_bias = true};
  Judgement other = trial.compare(nullptr, Tolerance::conformant);
  if (!(other.total().squared_error < judgement.total().squared_error)) {
    task.profile.freedoms = {};
    return;
  }
  judgement = std::move(other);
  result.freedom = task.tap() == Tap::vision_q_rope
                       ? "the angles are kept in FP32"
                       : "the bias is added after the product is rounded";
}

Result judge_output(const Case& problem, const Tensor& output, const Profile& profile,
                    bool tries_exact) {
  Task task = task_of(problem);
  Rows found = read_output(task, output, label_of(problem) + ": the output");
  Result result{.id = label_of(problem), .purpose = problem.purpose, .verdict = Verdict::exact};
  const auto same = [](float a, float b) { return a == b && std::isfinite(a); };
  if (tries_exact &&
      std::ranges::equal(task.run(cpu::evaluator()).values(), found.values(), same)) {
    return result;
  }

  task.profile = profile;
  const Trial trial(task, std::move(found), output.type);
  Judgement judgement = trial.compare(nullptr, Tolerance::conformant);
  if (!judgement.failing.empty() && is_in_tower(task.tap()))
    take_nearer_freedoms(task, trial, judgement, result);
  const Profile fitted = task.profile;
  std::vector<OtherReading> others = other_readings(fitted);
  // One op stands for several taps, so the kernel may be one that the profile leaves alone.
  if (!declarations(profile).empty()) others.push_back({{}, {task.tap()}});
  for (const OtherReading& other : others) {
    if (judgement.failing.empty() || std::ranges::count(other.taps, task.tap()) == 0) continue;
    task.profile = other.profile;
    if (Judgement again = trial.compare(nullptr, Tolerance::conformant); again.failing.empty())
      judgement = std::move(again);
    task.profile = fitted;
  }
  result.verdict = Verdict::conformant;
  result.relative_error = judgement.total().relative_error();
  if (judgement.failing.empty()) {
    note_narrow_storage(task, output.type, result);
    return result;
  }

  const Explanation explained = explain(KernelOp(trial, judgement.positions()), judgement);
  describe_failure(task, explained.failure, result);
  result.verdict = explained.verdict;
  std::ranges::copy(explained.notes, std::back_inserter(result.pattern));
  for (const Measurement& measured : explained.measured)
    result.pattern.push_back(measurement_text(measured));
  for (const Fault* cause : explained.found.causes) result.causes.emplace_back(cause->id);
  for (const Fault* other : explained.found.on_top_of) {
    result.pattern.push_back("it also has the fault " + std::string(other->id));
  }
  return result;
}

}  // namespace

Result judge(const Case& problem, const Tensor& output) {
  return judge_output(problem, output, {}, true);
}

Result judge(const Case& problem, const Tensor& output, const Profile& profile) {
  return judge_output(problem, output, profile, true);
}

Result judge(const Case& problem, std::span<const float> output) {
  return judge(problem, Tensor::of(DType::f32, {std::ssize(output)}, output));
}

Result judge(const Case& problem, std::span<const std::int32_t> output) {
  return judge(problem, Tensor::of({std::ssize(output)}, output));
}

Result judge_by_bounds(const Case& problem, const Tensor& output) {
  return judge_output(problem, output, {}, false);
}

}  // namespace step5::vectors
