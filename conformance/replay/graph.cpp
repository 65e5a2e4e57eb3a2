#include "conformance/replay/graph.hpp"

#include "ref_cpu/model/layer.hpp"

namespace step5 {
namespace {

/// The executor that writes the ops down.
struct Tracer {
  std::vector<Node>& nodes;
  Index tokens;
  Index layer = -1;

  template <class... Inputs>
  NodeId operator()(Tap tap, const Op& op, Inputs... inputs) {
    nodes.push_back({{layer, tap}, op, oracle::recipe_of(op, tap, tokens), {inputs...}});
    return std::ssize(nodes) - 1;
  }

  static NodeId history(Tap /*tap*/, NodeId value, Reach /*reach*/) { return value; }
};

}  // namespace

Graph::Graph(const Model& model, Index tokens, const Adaptation& adapt)
    : model_(model), tokens_(tokens) {
  Tracer run{nodes_, tokens};
  NodeId r = run_embed(run, model, tokens_node);
  for (run.layer = 0; run.layer < std::ssize(model.layers); ++run.layer) {
    r = run_layer(run, model, run.layer, r);
  }
  run_logits(run, model, run_final_norm(run, model, r));
  if (!adapt) return;
  for (Node& node : nodes_) adapt(node.recipe, node.id);
}

NodeId Graph::find(TapId id) const {
  const auto found = std::ranges::lower_bound(nodes_, id, {}, &Node::id);
  if (found == nodes_.end() || found->id != id) throw std::out_of_range("no tap " + id.name());
  return found - nodes_.begin();
}

Demand Graph::gaps_before(const Demand& targets,
                          const std::function<const Positions&(NodeId)>& known) const {
  Demand gaps;
  Demand pending = targets;
  while (!pending.empty()) {
    const auto latest = pending.extract(std::prev(pending.end()));
    const Node& node = nodes_[latest.key()];
    for (Index i = 0; i < std::ssize(node.inputs); ++i) {
      const NodeId input = node.inputs[i];
      if (input == tokens_node) continue;
      const Positions missing =
          without(oracle::rows_needed(node.recipe, i, latest.mapped()), known(input));
      if (missing.empty()) continue;
      gaps[input] = united(gaps[input], missing);
      pending[input] = united(pending[input], missing);
    }
  }
  return gaps;
}

}  // namespace step5
