#include "ref_cpu/model/graph.hpp"

#include <algorithm>
#include <numeric>

#include "ref_cpu/model/layer.hpp"

namespace step5 {
namespace {

/// The executor that writes the ops down.
struct GraphBuilder {
  struct Input {
    NodeId node = tokens_node;
    std::optional<Reach> reach;
  };

  Index tokens;
  Stage stage = Stage::input;
  Index layer = -1;
  ModelGraph nodes;

  template <class... Inputs>
  Input operator()(Tap tap, const Op& op, const Inputs&... inputs) {
    return {add({stage, {layer, tap}, op, {inputs.node...}, {inputs.reach...}})};
  }

  static Input history(Tap /*tap*/, const Input& value, Reach reach) { return {value.node, reach}; }

  NodeId add(ModelNode node) {
    RowLayout of_tokens;
    const auto layout = [&](NodeId in) -> RowLayout& {
      return in == tokens_node ? of_tokens : nodes[in].row;
    };
    const std::vector<NodeId>& in = node.inputs;
    node.row = std::visit(ResultLayout{layout(in.front()), layout(in.back()), tokens}, node.op);
    // A projection is flat until an op reads it by heads.
    if (node.as<NormRope>() != nullptr) layout(in[0]).shape = node.row.shape;
    if (node.as<SlidingAttention>() != nullptr || node.as<SparseAttention>() != nullptr) {
      layout(in[2]).shape = layout(in[1]).shape;
    }
    for (const NodeId input : in) {
      if (input != tokens_node) nodes[input].readers.push_back(std::ssize(nodes));
    }
    nodes.push_back(std::move(node));
    return std::ssize(nodes) - 1;
  }
};

}  // namespace

Index RowLayout::width() const {
  return std::reduce(shape.begin(), shape.end(), Index{1}, std::multiplies());
}

ModelGraph graph_of(const Model& model, Index tokens) {
  GraphBuilder run{tokens};
  auto r = run_embed(run, model, GraphBuilder::Input());
  run.stage = Stage::layers;
  for (run.layer = 0; run.layer < std::ssize(model.layers); ++run.layer) {
    r = run_layer(run, model, run.layer, r);
  }
  run.stage = Stage::output;
  run_logits(run, model, run_final_norm(run, model, r));
  return std::move(run.nodes);
}

ModelGraph slice_of(const ModelGraph& graph, const std::function<bool(const ModelNode&)>& keeps) {
  const auto first = std::ranges::find_if(graph, keeps);
  ModelGraph slice(first, std::find_if_not(first, graph.end(), keeps));
  const NodeId offset = first - graph.begin();
  for (ModelNode& node : slice) {
    for (NodeId& input : node.inputs) input -= offset;
    for (NodeId& reader : node.readers) reader -= offset;
    std::erase_if(node.readers, [&](NodeId reader) { return reader >= std::ssize(slice); });
  }
  return slice;
}

}  // namespace step5
