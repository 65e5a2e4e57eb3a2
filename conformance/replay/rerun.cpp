#include "conformance/replay/rerun.hpp"

#include "golden/regions.hpp"
#include "ref_cpu/base/error.hpp"
#include "ref_cpu/vector/cpu.hpp"

namespace step5 {

void rerun(const Evidence& evidence, const Demand& targets,
           const std::function<bool(NodeId)>& trusts,
           const std::function<bool(NodeId, const Rows&)>& visit) {
  const Graph& graph = evidence.graph();
  const Evaluator evaluate = cpu::evaluator();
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
    if (given != wanted) rows.merge(filled.at(node).select(without(wanted, given)));
    return rows;
  };

  for (const auto& [id, positions] : work) {
    const Node& node = graph[id];
    std::erase_if(filled, [&](const auto& entry) {
      const TapId held = graph[entry.first].id;
      return held.layer < node.id.layer - (held.tap == Tap::out || held.tap == Tap::embed ? 1 : 0);
    });
    std::vector<Rows> operands(node.inputs.size());
    Inputs inputs;
    for (Index i = 0; i < std::ssize(operands); ++i) {
      operands[i] = gather(node.inputs[i], oracle::rows_needed(node.recipe, i, positions));
      inputs.push_back(&operands[i]);
    }
    Rows result = evaluate(node.op, inputs);
    if (const auto* op = std::get_if<oracle::Scores>(&node.recipe.op)) {
      result = widened_scores(result, op->indexer.heads.groups, op->regions);
    }
    if (targets.contains(id) && !visit(id, result.select(targets.at(id)))) return;
    if (gaps.contains(id)) filled[id] = std::move(result);
    evidence.trace().release_pages();
  }
}

NodeId first_inexact(const Evidence& evidence, const Demand& targets) {
  auto next = targets.begin();
  const auto equals_port = [&](NodeId node, const Rows& ours) {
    const Rows theirs = evidence.tap(node)->read(ours.positions());
    const bool equal = std::ranges::equal(ours.values(), theirs.values(), [](float a, float b) {
      return a == b && std::isfinite(a);
    });
    if (equal) ++next;
    return equal;
  };
  try {
    rerun(
        evidence, targets, [](NodeId /*node*/) { return true; }, equals_port);
  } catch (const InputError&) {
    // A score that is not finite stopped the reference. The oracle will say where it came from.
  }
  return next == targets.end() ? evidence.graph().size() : next->first;
}

}  // namespace step5
