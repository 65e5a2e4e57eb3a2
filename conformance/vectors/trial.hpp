// Compares a kernel's output with the oracle's, under one supposition about the kernel.
#pragma once

#include "conformance/replay/judge.hpp"
#include "conformance/vectors/task.hpp"

namespace step5::vectors {

/// The step's recipe under the task's profile.
oracle::Recipe declared_recipe(const Task& task, const Step& step);

/// The step's recipe with the fault; empty if there is none, or it leaves the step alone.
std::optional<oracle::Recipe> faulty_recipe(const Task& task, const Step& step,
                                            const Variant* fault);

/// Whether the fault changes the task, and the case holds all that a kernel with it would read.
bool can_occur(const Task& task, const Variant& fault);

/// The task's inputs as the oracle takes them.
std::vector<oracle::Estimates> oracle_inputs(const Task& task);

class Trial {
 public:
  /// `found` is in the reference's own form. The task must outlive the trial.
  Trial(const Task& task, Rows found, DType storage);

  const Task& task() const { return task_; }
  const Rows& found() const { return found_; }

  /// The last step's result, or for a choice its scores, and that step's recipe. `fault` may be
  /// null.
  std::pair<oracle::Estimates, oracle::Recipe> predict(const Variant* fault,
                                                       oracle::Tolerance tolerance) const;
  Judgement compare(const Variant* fault, oracle::Tolerance tolerance) const;

 private:
  const Task& task_;
  std::vector<oracle::Estimates> inputs_;
  Rows found_;
  oracle::Format storage_;
};

/// The output as rows in the reference's own form. An InputError for a wrong type or shape.
Rows read_output(const Task& task, const Tensor& output, const std::string& origin);

/// Fills in everything about a failure but its verdict and causes.
void describe_failure(const Task& task, const Judgement& failure, Result& result);

/// As judge(), but never `exact`: for testing the bounds against the reference itself.
Result judge_by_bounds(const Case& problem, const Tensor& output);

}  // namespace step5::vectors
