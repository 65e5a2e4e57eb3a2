#include "conformance/oracle/graph.hpp"

namespace step5 {

Graph::Graph(const Model& model, Index tokens, const Adaptation& adapt)
    : model_(model), tokens_(tokens) {
  for (ModelNode& node : graph_of(model, tokens)) {
    oracle::Recipe recipe = oracle::recipe_of(node.op, node.id.tap, tokens);
    if (adapt) adapt(recipe, node.id);
    nodes_.push_back({std::move(node), std::move(recipe)});
  }
}

NodeId Graph::find(TapId id) const {
  const auto found = std::ranges::lower_bound(nodes_, id, {}, &Node::id);
  if (found == nodes_.end() || found->id != id) throw std::out_of_range("no tap " + id.name());
  return found - nodes_.begin();
}

Index Graph::rows(NodeId node) const {
  const Index lag = nodes_[node].id.mtp().value_or(-1) + 1;
  return std::max<Index>(tokens_ / nodes_[node].row.tokens_per_row - lag, 0);
}

NodeId Graph::start_of_layer(Index layer) const {
  const auto layer_of = [](const Node& node) { return node.id.layer; };
  return std::ranges::lower_bound(nodes_, layer, {}, layer_of) - nodes_.begin();
}

NodeId Graph::residual_before(NodeId node) const {
  node = start_of_layer(nodes_[node].id.layer) - 1;
  while (node != tokens_node && !is_residual(nodes_[node].id.tap)) --node;
  return node;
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
