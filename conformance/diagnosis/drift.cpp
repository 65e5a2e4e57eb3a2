#include "conformance/diagnosis/drift.hpp"

#include "ref_cpu/base/error.hpp"

namespace step5 {
namespace {

constexpr Index measured_rows = 128;

double relative_distance(const Rows& a, const Rows& b, const Rows& yardstick) {
  double error = 0;
  double size = 0;
  for (std::size_t i = 0; i < a.values().size(); ++i) {
    error += oracle::square(a.values()[i] - b.values()[i]);
    size += oracle::square(yardstick.values()[i]);
  }
  return std::sqrt(error / size);
}

}  // namespace

std::vector<LayerDrift> measure_drift(const Evidence& evidence, const Demand& targets,
                                      const Evaluator& evaluator) {
  const auto is_output = [&](NodeId node) {
    const Node& op = evidence.graph()[node];
    return role_of(op.id.tap) == Tap::out && op.stage != Stage::input;
  };
  Demand outputs;
  for (const auto& [node, positions] : targets) {
    if (is_output(node)) outputs[node] = sample(positions, measured_rows);
  }

  std::map<NodeId, Rows> from_tokens;
  std::vector<LayerDrift> drift;
  const auto keep = [&](NodeId node, const Rows& rows) {
    return from_tokens.emplace(node, rows).second;
  };
  const auto measure = [&](NodeId node, const Rows& from_port) {
    const Rows port = evidence.tap(node)->read(from_port.positions());
    const Rows& free = from_tokens.at(node);
    drift.push_back({evidence.graph()[node].depth, relative_distance(port, from_port, free),
                     relative_distance(from_port, free, free),
                     relative_distance(port, free, free)});
    return std::isfinite(drift.back().total);
  };
  try {
    rerun(
        evidence, outputs, [](NodeId /*node*/) { return false; }, keep, evaluator);
    rerun(evidence, outputs, is_output, measure, evaluator);
  } catch (const InputError&) {
    // A value that is not finite ends the table, and so does a missing weight. Both are reported.
  }
  return drift;
}

}  // namespace step5
