// The model as a list of nodes, made by running layer.hpp once. Whatever needs to know a tap's
// shape, type, order or history asks here, or asks taps.hpp, which does.
#pragma once

#include <functional>

#include "ref_cpu/checkpoint/model.hpp"
#include "ref_cpu/model/ops.hpp"
#include "ref_cpu/model/taps.hpp"

namespace step5 {

using NodeId = Index;

/// The input of the first node, in place of an id.
constexpr NodeId tokens_node = -1;

struct ModelNode {
  Stage stage;
  TapId id;
  Op op;
  std::vector<NodeId> inputs;
  /// For each input: how far back the op looks, unless it reads only the row at its own position.
  std::vector<std::optional<Reach>> reaches;
  std::vector<NodeId> readers;
  RowLayout row;

  /// Null if the op is another.
  template <class AnyOp>
  const AnyOp* as() const {
    return std::get_if<AnyOp>(&op);
  }
};

/// In the model's order: inputs come first.
using ModelGraph = std::vector<ModelNode>;

/// Only the width of `region_scores` depends on `tokens`.
ModelGraph graph_of(const Model& model, Index tokens);

/// Some consecutive nodes, numbered anew. The node before them takes the place of the tokens.
ModelGraph slice_of(const ModelGraph& graph, const std::function<bool(const ModelNode&)>& keeps);

}  // namespace step5
