#include "conformance/weights/weight_error.hpp"

#include "conformance/replay/replay.hpp"
#include "ref_cpu/base/parallel.hpp"
#include "ref_cpu/checkpoint/overlay.hpp"

namespace step5 {
namespace {

constexpr Index weighed_rows = 4;
constexpr Index compared_elements = Index{1} << 22;

/// The best 2-bit code of normal values is off by 34%, and unrelated values by 141%.
constexpr double beyond_quantising = 0.6;

struct Distance {
  double error = 0;
  double size = 0;

  void add(double found, double expected) {
    error += oracle::square(found - expected);
    size += oracle::square(expected);
  }
  void add(const Matrix& found, const Matrix& expected) {
    for (Index row = 0; row < found.rows; ++row) {
      const std::vector<float> a = found.row(row);
      const std::vector<float> b = expected.row(row);
      for (Index i = 0; i < found.columns; ++i) add(a[i], b[i]);
    }
  }
  double relative() const { return error == 0 ? 0 : std::sqrt(error / size); }
};

Distance distance_of(const NeededWeight& weight, const Op& port, const Op& original) {
  Distance distance;
  if (weight.expert) {
    const auto expert_of = [&](const Op& op) {
      return std::get<ExpertLinear>(op).stack.dequantized(*weight.expert);
    };
    distance.add(expert_of(port), expert_of(original));
    return distance;
  }
  const auto weight_in = [&](const Op& op) {
    const std::vector<Weight> all = weights_of(op);
    return *std::ranges::find(all, weight.tensor, [](const Weight& w) { return w.spec.name; });
  };
  const Weight ours = weight_in(original);
  const Weight theirs = weight_in(port);
  const Index step = ceil_div(compared_elements, ours.spec.columns());
  for (Index first = 0; first < ours.spec.rows(); first += step) {
    const Index rows = std::min(step, ours.spec.rows() - first);
    distance.add(theirs.dequantized(first, rows), ours.dequantized(first, rows));
  }
  return distance;
}

void compare_tensors(const Graph& graph, const Graph& original, const WeightNeeds& needs,
                     Report& report) {
  const Overlay& overlay = *overlay_of(graph.model());
  std::vector<NeededWeight> given = needs.weights;
  std::erase_if(given, [&](const NeededWeight& w) {
    return !overlay.supplies(w.tensor, w.expert.value_or(0));
  });
  std::vector<Distance> distances(given.size());
  parallel_for(std::ssize(given), [&](Index i) {
    distances[i] =
        distance_of(given[i], graph[given[i].first_use].op, original[given[i].first_use].op);
  });

  // A stack's experts are listed together.
  Distance tensor;
  bool is_implausible = false;
  for (std::size_t i = 0; i < given.size(); ++i) {
    is_implausible |= distances[i].relative() > beyond_quantising;
    tensor = {tensor.error + distances[i].error, tensor.size + distances[i].size};
    if (i + 1 < given.size() && given[i + 1].tensor == given[i].tensor) continue;
    report.weight_errors.push_back({given[i].tensor, std::exchange(tensor, {}).relative(),
                                    std::exchange(is_implausible, false)});
  }
}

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
                          const WeightNeeds& needs, Report& report) {
  compare_tensors(evidence.graph(), original, needs, report);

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
    Distance distance;
    for (std::size_t i = 0; i < found.values().size(); ++i) {
      distance.add(found.values()[i].value, expected.values()[i].value);
    }
    result->weight_error = distance.relative();
  }
}

}  // namespace step5
