// A case as ops of the model, with their inputs as rows.
#pragma once

#include <deque>

#include "conformance/profile/profile.hpp"
#include "conformance/vectors/operands.hpp"
#include "ref_cpu/model/host_engine.hpp"
#include "ref_cpu/model/taps.hpp"

namespace step5::vectors {

struct Step {
  Op op;
  Tap tap;  ///< one that the op makes, which settles its type and the faults that it can have
  /// Its operands, counting the task's inputs and then each step's result. Without any, the first
  /// step takes the inputs, and each later one the result of the one before.
  std::vector<Index> reads;
};

struct Task {
  std::vector<Step> steps;
  std::vector<Rows> inputs;
  Shape row;         ///< of the output
  Index tokens = 0;  ///< the sequence's length, where that fixes a row's width
  std::shared_ptr<const Operands> weights;
  Profile profile;  ///< for the oracle; run() is the specification

  Tap tap() const { return steps.back().tap; }
  /// The positions of the output's rows; for summaries, their regions.
  Positions positions() const;
  Shape output_shape() const;
  Rows run(const Evaluator& evaluate) const;

  /// `results` are those of the steps before it.
  template <class Table>
  std::vector<const Table*> operands_of(const Step& step, const std::vector<Table>& given,
                                        const std::deque<Table>& results) const {
    const Index count = std::ssize(given);
    const Positions usual =
        results.empty() ? position_range(0, count) : Positions{count + std::ssize(results) - 1};
    std::vector<const Table*> operands;
    for (const Index i : step.reads.empty() ? usual : step.reads)
      operands.push_back(i < count ? &given[i] : &results[i - count]);
    return operands;
  }
};

/// An InputError unless the case is a valid call of its op. The case must outlive the task.
Task task_of(const Case& problem);

/// Any evaluator as a kernel.
Kernel kernel_of(Evaluator evaluate);

}  // namespace step5::vectors
