#include "conformance/replay/rerun.hpp"

#include "conformance/oracle/choice.hpp"
#include "golden/regions.hpp"
#include "ref_cpu/base/error.hpp"
#include "ref_cpu/scalar/attention.hpp"
#include "ref_cpu/vector/cpu.hpp"

namespace step5 {
namespace {

/// Rows computed together. It bounds how much of a long trace is held as FP32.
constexpr Index rerun_rows = 4096;

/// The keys in the chosen regions: a few thousand for each query, however long the history is.
Positions attended_keys(const SparseAttention& op, const Rows& regions) {
  std::vector<bool> is_attended(regions.positions().back() + 1);
  for (Index row = 0; row < regions.size(); ++row) {
    for (Index group = 0; group < op.heads.groups; ++group) {
      const auto chosen = part(regions[row], group, regions.width() / op.heads.groups);
      for (const auto& segment :
           scalar::region_segments(regions.position(row), chosen, op.region)) {
        for (const Index key : segment) {
          if (key != scalar::masked) is_attended[key] = true;
        }
      }
    }
  }
  Positions keys;
  for (Index key = 0; key < std::ssize(is_attended); ++key) {
    if (is_attended[key]) keys.push_back(key);
  }
  return keys;
}

/// Ops index by the ids, and a choice whose scores are not in the trace may never have been judged.
void require_valid_choices(const Node& node, const Rows& ids) {
  for (const Index position : ids.positions()) {
    if (oracle::read_choice(node.recipe, position, ids.at(position))) continue;
    throw InputError("{} at position {} is no valid choice", node.id.name(), position);
  }
}

template <class Gather>
Rows compute_block(const Node& node, const Positions& positions, const Gather& gather,
                   const Evaluator& evaluate) {
  const auto* sparse = std::get_if<SparseAttention>(&node.op);
  std::vector<Rows> operands(node.inputs.size());
  Inputs inputs(operands.size());
  for (Index i = std::ssize(operands) - 1; i >= 0; --i) {  // the regions before the history
    Positions wanted = oracle::rows_needed(node.recipe, i, positions);
    if (sparse != nullptr && node.reaches[i]) {
      wanted = shared(wanted, attended_keys(*sparse, operands.back()));
    }
    operands[i] = gather(node.inputs[i], wanted);
    inputs[i] = &operands[i];
  }
  Rows result = evaluate(node.op, inputs);
  if (const auto* op = std::get_if<oracle::ops::RegionScores>(&node.recipe.op)) {
    result = widened_scores(result, op->indexer.heads.groups, op->regions);
  }
  return result;
}

bool equals_port(const TraceTap& tap, const Rows& ours) {
  return std::ranges::all_of(in_blocks(ours.positions(), rerun_rows), [&](const Positions& block) {
    const Rows theirs = tap.read(block);
    return std::ranges::all_of(block, [&](Index position) {
      return std::ranges::equal(ours.at(position), theirs.at(position),
                                [](float a, float b) { return a == b && std::isfinite(a); });
    });
  });
}

}  // namespace

void rerun(const Evidence& evidence, const Demand& targets,
           const std::function<bool(NodeId)>& trusts,
           const std::function<bool(NodeId, const Rows&)>& visit, const Evaluator& evaluator) {
  const Graph& graph = evidence.graph();
  const Evaluator evaluate = evaluator ? evaluator : cpu::evaluator();
  const Positions none;
  const auto known = [&](NodeId node) -> const Positions& {
    return trusts(node) ? evidence.known(node) : none;
  };
  Demand work = graph.gaps_before(targets, known);
  const Demand gaps = work;
  for (const auto& [node, positions] : targets) work[node] = united(work[node], positions);

  std::map<NodeId, Rows> filled;
  const auto gather = [&](NodeId node, const Positions& wanted) {
    if (node == tokens_node) return evidence.tokens_at<float>(wanted);
    const Positions given = shared(wanted, known(node));
    Rows rows = given.empty() ? Rows() : evidence.tap(node)->read(given);
    if (graph[node].recipe.is_choice()) require_valid_choices(graph[node], rows);
    if (given != wanted) rows.merge(filled.at(node).select(without(wanted, given)));
    return rows;
  };

  Index layer = -1;
  for (const auto& [id, positions] : work) {
    const Node& node = graph[id];
    if (std::exchange(layer, node.id.layer) != node.id.layer) graph.model().source->release_pages();
    std::erase_if(filled, [&](const auto& entry) {
      const Node& held = graph[entry.first];
      return held.depth < node.depth - (is_residual(held.id.tap) ? 1 : 0);
    });
    Rows result;
    for (const Positions& block : in_blocks(positions, rerun_rows)) {
      result.append(compute_block(node, block, gather, evaluate));
      evidence.trace().release_pages();
    }
    if (const auto target = targets.find(id); target != targets.end()) {
      const bool is_whole = target->second == positions;
      if (!(is_whole ? visit(id, result) : visit(id, result.select(target->second)))) return;
    }
    if (gaps.contains(id)) filled[id] = std::move(result);
  }
}

namespace {

NodeId first_differing(const Evidence& evidence, const Demand& targets,
                       const Evaluator& evaluator) {
  auto next = targets.begin();
  const auto go_on_if_equal = [&](NodeId node, const Rows& ours) {
    const bool equal = equals_port(*evidence.tap(node), ours);
    if (equal) ++next;
    return equal;
  };
  try {
    rerun(
        evidence, targets, [](NodeId /*node*/) { return true; }, go_on_if_equal, evaluator);
  } catch (const InputError&) {
    // A score that is not finite, or an invalid choice, stopped the reference. The oracle goes on.
  }
  return next == targets.end() ? evidence.graph().size() : next->first;
}

}  // namespace

NodeId first_inexact(const Evidence& evidence, const Demand& targets, const Evaluator& evaluator) {
  // Another engine's bits nearly always differ in the first rows, which saves computing the rest.
  NodeId first = evidence.graph().size();
  for (const Index most : {Index{2}, Index{64}, INT64_MAX}) {
    Demand early(targets.begin(), targets.lower_bound(first));
    bool is_whole = true;
    for (auto& [node, rows] : early) {
      is_whole &= std::ssize(rows) <= most;
      rows.resize(std::min(most, std::ssize(rows)));
    }
    first = std::min(first, first_differing(evidence, early, evaluator));
    if (is_whole) break;
  }
  return first;
}

}  // namespace step5
