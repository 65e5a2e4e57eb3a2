// The model's graph with a recipe at each node, so that any tap can be recomputed at any rows.
#pragma once

#include <functional>
#include <map>

#include "conformance/oracle/ops.hpp"
#include "ref_cpu/model/graph.hpp"

namespace step5 {

struct Node : ModelNode {
  oracle::Recipe recipe;
};

/// Rows by node.
using Demand = std::map<NodeId, Positions>;

class Graph {
 public:
  /// Turns the specification's recipe into the one that a port declares.
  using Adaptation = std::function<void(oracle::Recipe&, TapId)>;

  /// The model must outlive the graph.
  Graph(const Model& model, Index tokens, const Adaptation& adapt = {});

  const Model& model() const { return model_; }
  Index tokens() const { return tokens_; }
  /// In the model's order: inputs come first.
  const std::vector<Node>& nodes() const { return nodes_; }
  const Node& operator[](NodeId node) const { return nodes_[node]; }
  Index size() const { return std::ssize(nodes_); }
  NodeId find(TapId id) const;
  /// How many rows the node has.
  Index rows(NodeId node) const;
  /// What the node reads as that input, if it follows the recipe.
  NodeId input_of(NodeId node, const oracle::Recipe& recipe, Index input) const {
    return recipe.reads && input == 0 ? find(*recipe.reads) : nodes_[node].inputs[input];
  }
  NodeId start_of_layer(Index layer) const;
  /// The residual that the node's layer starts from, or `tokens_node` before the first.
  NodeId residual_before(NodeId node) const;

  /// The rows that must be computed on the way to `targets`, when each node's `known` rows need no
  /// computing. A target's own rows are included only if a later target needs them.
  Demand gaps_before(const Demand& targets,
                     const std::function<const Positions&(NodeId)>& known) const;

 private:
  const Model& model_;
  Index tokens_;
  std::vector<Node> nodes_;
};

}  // namespace step5
