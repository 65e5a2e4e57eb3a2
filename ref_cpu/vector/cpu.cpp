#include "ref_cpu/vector/cpu.hpp"

#include "ref_cpu/base/parallel.hpp"
#include "ref_cpu/scalar/scalar.hpp"

namespace step5::cpu {
namespace {

constexpr Index task_rows = 32;

template <class AnyOp>
constexpr bool is_product = std::is_invocable_v<ProductOps, AnyOp, Rows> ||
                            std::is_invocable_v<ProductOps, AnyOp, Rows, Rows> ||
                            std::is_invocable_v<ProductOps, AnyOp, Rows, Rows, Rows> ||
                            std::is_invocable_v<ProductOps, AnyOp, Rows, Rows, Rows, Rows>;

/// Runs a scalar op on slices of its rows. A slice never parts the positions of one `unit`.
Rows scalar_in_slices(const Op& op, const Inputs& inputs, Index unit) {
  std::vector<Positions> slices;
  for (const Index position : inputs.front()->positions()) {
    if (slices.empty() || (std::ssize(slices.back()) >= task_rows &&
                           slices.back().back() / unit != position / unit)) {
      slices.emplace_back();
    }
    slices.back().push_back(position);
  }
  if (slices.size() <= 1) return scalar::evaluate(op, inputs);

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
      if constexpr (is_product<AnyOp>) {
        return spread(ProductOps{kernel}, known, inputs);
      } else if constexpr (std::is_same_v<AnyOp, Summarize>) {
        return scalar_in_slices(op, inputs, known.region);
      } else {
        return scalar_in_slices(op, inputs, 1);
      }
    };
    return std::visit(compute, op);
  };
}

}  // namespace step5::cpu
