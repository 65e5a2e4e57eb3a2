#include "ref_cpu/vector/cpu.hpp"

#include "ref_cpu/base/parallel.hpp"
#include "ref_cpu/scalar/scalar.hpp"

namespace step5::cpu {
namespace {

constexpr Index task_rows = 32;

template <class AnyOp>
constexpr bool is_vectorised = std::is_invocable_v<VectorOps, AnyOp, Rows> ||
                               std::is_invocable_v<VectorOps, AnyOp, Rows, Rows> ||
                               std::is_invocable_v<VectorOps, AnyOp, Rows, Rows, Rows> ||
                               std::is_invocable_v<VectorOps, AnyOp, Rows, Rows, Rows, Rows>;

/// Runs a scalar op on slices of its rows, unless it reads across them.
Rows scalar_in_slices(const Op& op, const Inputs& inputs) {
  const std::vector<Positions> slices = in_blocks(inputs.front()->positions(), task_rows);
  if (slices.size() <= 1 || std::holds_alternative<Windows>(op))
    return scalar::evaluate(op, inputs);

  std::vector<Rows> results(slices.size());
  parallel_for(std::ssize(slices), [&](Index task) {
    std::vector<Rows> parts(inputs.size());
    Inputs part_inputs;
    for (std::size_t i = 0; i < inputs.size(); ++i) {
      parts[i] = inputs[i]->select(slices[task]);
      part_inputs.push_back(&parts[i]);
    }
    results[task] = scalar::evaluate(op, part_inputs);
  });
  Rows joined;
  for (const Rows& result : results) joined.append(result);
  return joined;
}

}  // namespace

Evaluator evaluator(const PanelKernel& kernel) {
  return [&kernel](const Op& op, const Inputs& inputs) {
    const auto compute = [&]<class AnyOp>(const AnyOp& known) {
      if constexpr (is_vectorised<AnyOp>) {
        return spread(VectorOps{kernel}, known, inputs);
      } else {
        return scalar_in_slices(op, inputs);
      }
    };
    return std::visit(compute, op);
  };
}

}  // namespace step5::cpu
