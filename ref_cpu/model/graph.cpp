#include "ref_cpu/model/graph.hpp"

#include <algorithm>
#include <map>

#include "ref_cpu/model/prediction.hpp"
#include "ref_cpu/model/tower.hpp"

namespace step5 {
namespace {

/// The executor that writes the ops down.
struct GraphBuilder {
  struct Input {
    NodeId node = tokens_node;
    std::optional<Reach> reach;
  };

  const Config& config;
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
    node.row.tokens_per_row *= layout(in.front()).tokens_per_row;
    node.depth = depth_of(config, layer);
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

ModelGraph graph_of(const Model& model, Index tokens) {
  const bool is_tower = model.config.is_tower();
  const GraphBuilder::Input input;
  GraphBuilder run{model.config, tokens};
  auto r = is_tower ? run_patches(run, model, input) : run_embed(run, model, input);
  run.stage = Stage::layers;
  for (run.layer = 0; run.layer < std::ssize(model.layers); ++run.layer) {
    r = is_tower ? run_block(run, model, run.layer, r) : run_layer(run, model, run.layer, r);
  }
  run.stage = Stage::output;
  is_tower ? run_projector(run, model, r) : run_logits(run, model, run_final_norm(run, model, r));
  run.stage = Stage::prediction;
  for (Index stage = 0; stage < std::ssize(model.stages); ++stage) {
    run.layer = first_stage_layer + stage;
    r = run_stage(run, model, stage, input, r);
    run_stage_logits(run, model, stage, run_stage_norm(run, model, stage, r));
  }
  return std::move(run.nodes);
}

ModelGraph slice_of(const ModelGraph& graph, const std::function<bool(const ModelNode&)>& keeps) {
  const auto first = std::ranges::find_if(graph, keeps);
  ModelGraph slice(first, std::find_if_not(first, graph.end(), keeps));
  const NodeId offset = first - graph.begin();
  std::map<NodeId, NodeId> outside;
  for (ModelNode& node : slice) {
    for (NodeId& input : node.inputs) {
      input = input >= offset ? input - offset
                              : outside.try_emplace(input, -1 - std::ssize(outside)).first->second;
    }
    for (NodeId& reader : node.readers) reader -= offset;
    std::erase_if(node.readers, [&](NodeId reader) { return reader >= std::ssize(slice); });
  }
  return slice;
}

}  // namespace step5
