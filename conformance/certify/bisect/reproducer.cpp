#include "conformance/certify/bisect/reproducer.hpp"

#include "conformance/replay/replay.hpp"
#include "conformance/replay/rerun.hpp"
#include "ref_cpu/base/error.hpp"
#include "ref_cpu/base/scratch.hpp"

namespace step5::certify {
namespace {

/// Across a gap, `check` judges the inputs too, so those come with their own, back to the layer's.
RowsByTap rows_with_inputs(const Observation& seen, const Positions& rows) {
  const Graph graph(seen.model, seen.length());
  const TapId target = seen.finding->id;
  const bool has_gap = !seen.gap_before(*seen.finding).empty();
  const Positions none;
  Demand demand{{graph.find(target), rows}};
  demand.merge(graph.gaps_before(demand, [&](NodeId node) -> const Positions& {
    return has_gap && graph[node].id.layer == target.layer ? none : seen.rows_of(graph[node].id);
  }));

  RowsByTap kept{{target, rows}};
  for (const auto& [node, positions] : demand) {
    for (Index i = 0; i < std::ssize(graph[node].inputs); ++i) {
      if (graph[node].inputs[i] == tokens_node) continue;
      const TapId id = graph[graph[node].inputs[i]].id;
      kept[id] =
          united(kept[id], shared(rows_needed(graph[node].recipe, i, positions), seen.rows_of(id)));
    }
  }
  for (const auto& [id, positions] : RowsByTap(kept)) {
    const TapId ids{id.layer, Tap::router_ids};
    if (follows_slots(id.tap)) kept[ids] = united(kept[ids], positions);
  }
  return kept;
}

/// Empty for a choice whose scores are not finite.
std::optional<Rows> expected_rows(const Evidence& evidence, NodeId node, const Positions& rows) {
  const oracle::Recipe& recipe = evidence.graph()[node].recipe;
  if (recipe.is_choice()) {
    std::optional<Rows> chosen;
    try {
      rerun(
          evidence, {{node, rows}}, [](NodeId /*node*/) { return true; },
          [&](NodeId /*node*/, const Rows& ours) { return (chosen = ours).has_value(); });
    } catch (const InputError&) {
      return std::nullopt;
    }
    return chosen;
  }
  Replay replay(evidence, {{node, rows}});
  replay.advance_to(node);
  const oracle::Estimates estimates = replay.predict(node, rows, {});
  Rows expected(rows, estimates.width());
  std::ranges::transform(estimates.values(), expected.values().begin(), [&](oracle::Uncertain x) {
    return static_cast<float>(recipe.actual_output().round(x.value));
  });
  return expected;
}

void write_expected(const Trace& trace, const Config& config, TapId id, const Rows& expected,
                    const Path& path) {
  const Index tokens = std::ssize(trace.tokens());
  const std::string name =
      id.tap == Tap::regions ? fmt::format("layers.{}.region_ids", id.layer) : id.name();
  Shape shape = row_shape(config, id.tap, tokens);
  shape.insert(shape.begin(), expected.size());
  TraceWriter file(path,
                   {{name, is_float(type_of(id.tap)) ? DType::f32 : DType::i32, shape},
                    {name + ".positions", DType::i64, {expected.size()}}},
                   config, trace.tokens(), trace.image());
  file.append(name, expected.values());
  file.append(name + ".positions", std::as_bytes(std::span(expected.positions())));
  file.commit();
}

}  // namespace

Positions fewest_failing_rows(const Observation& seen, Verdict required,
                              const CheckOptions& options) {
  const Finding& finding = *seen.finding;
  CheckOptions narrow = options;
  narrow.trusts_weights = true;
  narrow.layers = Positions{finding.id.layer};
  narrow.fills_gaps = !seen.gap_before(finding).empty();
  narrow.fail_fast = false;
  const auto fails = [&](const Positions& rows) {
    const ScratchFolder folder;
    write_excerpt(*seen.trace, seen.model.config, rows_with_inputs(seen, rows), folder.path());
    const Report report = check(seen.model, Trace(folder.path(), seen.model.config), narrow);
    const auto tap = std::ranges::find(report.taps, finding.id, &TapResult::id);
    return tap != report.taps.end() && tap->verdict > required;
  };

  if (fails({finding.positions.front()})) return {finding.positions.front()};
  const Positions& all = seen.rows_of(finding.id);
  Index count = std::ranges::upper_bound(all, finding.positions.front()) - all.begin();
  for (; count < std::ssize(all); count += 1 + count / 4) {
    Positions rows(all.begin(), all.begin() + count);
    if (fails(rows)) return rows;
  }
  return all;
}

std::vector<std::string> write_reproducer(const Observation& seen, const Positions& rows,
                                          const CheckOptions& options, const Path& folder) {
  const TapId id = seen.finding->id;
  const Config& config = seen.model.config;
  write_excerpt(*seen.trace, config, rows_with_inputs(seen, rows), folder / "trace");

  const Trace trace(folder / "trace", config);
  const Graph graph = options.profile.graph(seen.model, seen.length());
  if (const auto expected = expected_rows(Evidence(graph, trace), graph.find(id), rows)) {
    write_expected(trace, config, id, *expected, folder / "expected.safetensors");
  }
  if (seen.gap_before(*seen.finding).empty()) return {"--no-gaps"};
  if (stage_of(id) == Stage::output) return {};
  return {"--layers", std::to_string(depth_of(config, id.layer))};
}

}  // namespace step5::certify
