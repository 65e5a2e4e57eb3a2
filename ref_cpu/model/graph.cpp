#include "ref_cpu/model/graph.hpp"

#include <algorithm>
#include <numeric>

#include "ref_cpu/model/layer.hpp"

namespace step5 {
namespace {

/// The layout of each op's result. Most give BF16 rows that look like their first input's.
struct ResultLayout {
  const RowLayout& first;
  const RowLayout& last;
  Index tokens;

  template <class AnyOp>
  RowLayout operator()(const AnyOp& /*op*/) const {
    return {first.shape, DType::bf16, first.by_slot};
  }

  RowLayout operator()(const Embed& op) const { return {{op.table.spec.columns()}}; }
  RowLayout operator()(const Linear& op) const { return {{op.weight.spec.rows()}}; }
  RowLayout operator()(const ScaledLinear& op) const {
    return {{op.linear.weight.spec.rows()}, DType::f32};
  }
  RowLayout operator()(const NormRope& op) const {
    const Index dim = op.norm.weight.spec.columns();
    return {{first.width() / dim, dim}};
  }
  RowLayout operator()(const Summarize& op) const {
    return {.shape = first.shape, .type = DType::e4m3, .tokens_per_row = op.region};
  }
  RowLayout operator()(const RegionScores& op) const {
    return {{op.indexer.heads.groups, tokens / op.indexer.region}, DType::f32};
  }
  RowLayout operator()(const SelectRegions& op) const {
    return {{op.indexer.heads.groups, op.indexer.topk + 1}, DType::i32};
  }
  RowLayout operator()(const Add& /*op*/) const { return {first.shape, DType::f32}; }
  RowLayout operator()(const RouterLogits& op) const {
    return {{op.weight.spec.shape.front()}, DType::f32};
  }
  RowLayout operator()(const TopExperts& op) const { return {{op.slots}, DType::i32}; }
  RowLayout operator()(const RouterWeights& /*op*/) const { return {last.shape, DType::f32, true}; }
  RowLayout operator()(const ExpertLinear& op) const {
    return {{last.width(), op.stack.outputs()}, DType::bf16, true};
  }
  RowLayout operator()(const RoutedSum& /*op*/) const { return {{first.shape.back()}}; }
};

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
