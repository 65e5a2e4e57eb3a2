// The model as a list of nodes, made by running layer.hpp and prediction.hpp, or tower.hpp, once.
// Whatever needs to know a tap's shape, type, order or history asks here, or asks taps.hpp, which
// does.
#pragma once

#include <functional>

#include "ref_cpu/checkpoint/model.hpp"
#include "ref_cpu/model/ops.hpp"
#include "ref_cpu/model/taps.hpp"

namespace step5 {

using NodeId = Index;

/// The model's input, in place of an id: the tokens, or for the tower the patches.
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
  Index depth = 0;  ///< depth_of() its layer. It reads no residual from further back than depth − 1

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

/// Some consecutive nodes, numbered anew. What they read from outside becomes −1, −2 and so on, in
/// the order of first use.
ModelGraph slice_of(const ModelGraph& graph, const std::function<bool(const ModelNode&)>& keeps);

}  // namespace step5
