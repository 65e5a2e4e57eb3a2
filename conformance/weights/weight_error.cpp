#include "conformance/weights/weight_error.hpp"

#include "conformance/replay/replay.hpp"
#include "conformance/weights/conversion.hpp"
#include "ref_cpu/checkpoint/overlay.hpp"

namespace step5 {
namespace {

constexpr Index weighed_rows = 4;

bool reads_overlay(const Evidence& evidence, NodeId node, const Positions& rows) {
  const Overlay& overlay = *overlay_of(evidence.graph().model());
  Demand path = evidence.gaps_before(node, rows);
  path[node] = rows;
  return std::ranges::any_of(path, [&](const auto& step) {
    const Op& op = evidence.graph()[step.first].op;
    std::vector<Weight> weights = weights_of(op);
    if (const auto* experts = std::get_if<ExpertLinear>(&op))
      weights.push_back(experts->stack.values);
    return std::ranges::any_of(weights,
                               [&](const Weight& w) { return overlay.supplies(w.spec.name); });
  });
}

}  // namespace

void measure_weight_error(const Evidence& evidence, const Graph& original, const Demand& targets,
                          const WeightNeeds& needs, Report& report, const Profile& profile) {
  report.weight_errors = judge_conversion(evidence.graph().model(), needs.weights, profile);

  Demand sampled;
  for (const auto& [node, rows] : targets) {
    const Positions few = sample(rows, weighed_rows);
    if (!original[node].recipe.is_choice() && reads_overlay(evidence, node, few))
      sampled[node] = few;
  }
  const Evidence same_inputs(original, evidence.trace());
  Replay with_port(evidence, sampled);
  Replay with_original(same_inputs, sampled);
  for (const auto& [node, rows] : sampled) {
    const auto result = std::ranges::find(report.taps, original[node].id, &TapResult::id);
    if (result == report.taps.end()) break;  // the check stopped early
    with_port.advance_to(node);
    with_original.advance_to(node);
    const oracle::Estimates found = with_port.predict(node, rows, {});
    const oracle::Estimates expected = with_original.predict(node, rows, {});
    double error = 0;
    double size = 0;
    for (std::size_t i = 0; i < found.values().size(); ++i) {
      error += oracle::square(found.values()[i].value - expected.values()[i].value);
      size += oracle::square(expected.values()[i].value);
    }
    result->weight_error = error == 0 ? 0 : std::sqrt(error / size);
  }
}

}  // namespace step5
