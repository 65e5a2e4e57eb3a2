#include "conformance/vectors/task.hpp"

#include "conformance/backends.hpp"
#include "ref_cpu/scalar/indexer.hpp"
#include "ref_cpu/vector/cpu.hpp"

namespace step5::vectors {

Positions Task::positions() const {
  const auto* summarize = std::get_if<Summarize>(&steps.front().op);
  const Positions& given = inputs.front().positions();
  if (const auto* windows = std::get_if<Windows>(&steps.front().op))
    return windows->centred_in(given);
  return summarize != nullptr ? scalar::complete_regions(given, summarize->region) : given;
}

Shape Task::output_shape() const {
  Shape shape = row;
  shape.insert(shape.begin(), std::ssize(positions()));
  return shape;
}

Rows Task::run(const Evaluator& evaluate) const {
  std::deque<Rows> results;
  for (const Step& step : steps)
    results.push_back(evaluate(step.op, operands_of(step, inputs, results)));
  return std::move(results.back());
}

Kernel kernel_of(Evaluator evaluate) {
  return [evaluate = std::move(evaluate)](const Case& problem) {
    const Task task = task_of(problem);
    const Rows result = task.run(evaluate);
    const DType type = type_of(task.tap());
    if (is_float(type)) return Tensor::of(type, task.output_shape(), result.values());
    const std::vector<std::int32_t> ids(result.values().begin(), result.values().end());
    return Tensor::of(task.output_shape(), ids);
  };
}

Kernel backend_kernel(const std::string& backend) {
  const Backend chosen = backend_named(backend);
  require_available(chosen);
  return kernel_of(make_evaluator(chosen));
}

Tensor expected_output(const Case& problem) { return kernel_of(cpu::evaluator())(problem); }

}  // namespace step5::vectors
