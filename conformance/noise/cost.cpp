#include "conformance/noise/cost.hpp"

#include <chrono>

#include "conformance/noise/assessment.hpp"
#include "ref_cpu/base/error.hpp"
#include "ref_cpu/base/parallel.hpp"

namespace step5::noise {
namespace {

// From profiles of checks at the release's widths.

/// Every row is run as the base and as noise; parts, flips and the other ops add half as much.
constexpr double runs_of_each_row = 3;
/// The reruns that a gap takes for its faults and for the noise of few rows, in rows.
constexpr double rows_for_directions = 200;
/// A pass over few rows costs as much as one over this many, and a gap takes several passes.
constexpr double least_rows_of_all_passes = 80;
/// A tapped product takes its sum and its terms' squares.
constexpr double runs_of_tapped_products = 2;
/// The oracle's multiply-adds a second in attention, on one thread.
constexpr double oracle_rate = 4e9;

/// Less work than this takes a few seconds anywhere.
constexpr double small_work = 1e12;

struct Work {
  double weights = 0;  ///< that are read
  double sums = 0;     ///< multiply-adds
};

Work work_of(const Graph& graph, NodeId node, const Positions& positions) {
  const oracle::AnyOp& op = graph[node].recipe.op;
  const Config& config = graph.model().config;
  const auto rows = static_cast<double>(positions.size());
  if (const auto* product = std::get_if<oracle::ops::Linear>(&op)) {
    const auto weights = static_cast<double>(product->weight.spec.elements());
    return {weights, weights * rows};
  }
  if (const auto* experts = std::get_if<oracle::ops::ExpertLinear>(&op)) {
    const auto each = static_cast<double>(experts->stack.inputs() * experts->stack.outputs());
    const double uses = rows * static_cast<double>(config.slots);
    return {each * std::min(uses, static_cast<double>(config.experts)), each * uses};
  }
  Work work;
  if (const auto* attention = std::get_if<oracle::ops::Attention>(&op)) {
    for (const Index position : positions) {
      work.sums += static_cast<double>(
          2 * (attention->latest(position) + 1 - attention->earliest(position)) *
          config.heads.count * config.heads.dim);
    }
  }
  return work;
}

template <class Body>
double seconds_of(Body body) {
  const auto start = std::chrono::steady_clock::now();
  body();
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

/// Seconds for each weight that is read, and for each multiply-add.
Work time_machine(const std::shared_ptr<fp32::Machine>& machine, const Weight& weight) {
  constexpr Index rows = 512;
  Workbench bench(machine);
  const Value x = bench.upload(Rows(position_range(0, rows), weight.spec.columns()));
  const Value y = bench.blank(x.positions, weight.spec.rows());
  const auto weights = [&] {
    return bench.weights({weight, {}}, 0, 0, [] { return oracle::ScaleGrid(); });
  };
  const double loading = seconds_of([&] {
    weights();
    bench.download(x.select({0}));
  });
  fp32::Batch batch{x.rows};
  for (Index row = 0; row < rows; ++row) batch.y.push_back(y.data() + row * y.width);
  batch.close(y.width, x.width, weights());
  const auto multiply = [&] {
    bench.multiply(batch);
    bench.download(y.select({0}));
  };
  const double multiplying = std::min(seconds_of(multiply), seconds_of(multiply));
  const auto count = static_cast<double>(weight.spec.elements());
  // A device takes longer to set up its first load than to do it.
  return {std::min(loading, multiplying) / count, multiplying / count / rows};
}

}  // namespace

double seconds_for(const Evidence& evidence, const Demand& targets,
                   const std::shared_ptr<fp32::Machine>& machine) {
  const Graph& graph = evidence.graph();
  Demand far;
  Work reruns;
  double oracle_sums = 0;
  for (const auto& [node, rows] : targets) {
    const Positions indirect = without(rows, evidence.rows_with_inputs(node, rows));
    if (!indirect.empty() && is_far(evidence, node, indirect)) far[node] = indirect;
    const Work direct = work_of(graph, node, far.contains(node) ? without(rows, indirect) : rows);
    if (direct.weights == 0) oracle_sums += direct.sums;
    if (direct.weights == 0 || direct.sums == 0) continue;
    reruns.weights += direct.weights;
    reruns.sums += runs_of_tapped_products * direct.sums;
  }
  Demand computed = evidence.gaps_before(far);
  computed.insert(far.begin(), far.end());
  for (const auto& [node, rows] : computed) {
    const Work work = work_of(graph, node, rows);
    reruns.weights += work.weights;
    reruns.sums += runs_of_each_row * work.sums + least_rows_of_all_passes * work.weights +
                   rows_for_directions * work_of(graph, node, {rows.back()}).sums;
  }

  const double oracle_seconds = oracle_sums / oracle_rate / thread_count();
  if (reruns.sums < small_work) return oracle_seconds;
  const Index layers = std::ssize(graph.model().layers);
  const Index layer = std::clamp<Index>(graph[targets.begin()->first].id.layer, 0, layers - 1);
  try {
    const Model& model = graph.model();
    const Work each =
        time_machine(machine, model.config.is_tower() ? model.tower.blocks[layer].qkv.weight
                                                      : model.layers[layer].q);
    return oracle_seconds + reruns.weights * each.weights + reruns.sums * each.sums;
  } catch (const InputError&) {
    return oracle_seconds;  // the check says what is wrong with the weight, if it needs it
  }
}

}  // namespace step5::noise
