#include "ref_cuda/fusion/fusion.hpp"

#include <algorithm>

namespace step5::cuda {
namespace {

class FusionPlanner {
 public:
  FusionPlanner(const ModelGraph& graph, std::span<const Wanted> wanted)
      : graph_(graph), wanted_(wanted), is_planned_(graph.size()) {}

  std::vector<Launch> plan() {
    std::vector<Launch> launches;
    for (NodeId node = 0; node < std::ssize(graph_); ++node) {
      if (is_planned_[node] || is_left_to_sum(node)) continue;
      launches.push_back(launch_at(node));
      launches.back().turn = node;
      for (const NodeId each : launches.back().nodes) is_planned_[each] = true;
    }
    return launches;
  }

 private:
  using Kind = Launch::Kind;

  template <class... Ops>
  bool is(NodeId node) const {
    return node >= 0 && (std::holds_alternative<Ops>(graph_[node].op) || ...);
  }
  NodeId input(NodeId node, Index which) const { return graph_[node].inputs[which]; }
  bool is_ready(NodeId node) const { return node < 0 || is_planned_[node]; }

  /// Whether one op of that type alone reads the node, as that input.
  template <class Reader>
  bool feeds_only(NodeId node, Index which) const {
    const std::vector<NodeId>& readers = graph_[node].readers;
    return readers.size() == 1 && is<Reader>(readers[0]) && input(readers[0], which) == node;
  }
  /// The same, where the result need never be stored.
  template <class Reader>
  bool vanishes_into(NodeId node, Index which) const {
    return wanted_[node] == Wanted::none && feeds_only<Reader>(node, which);
  }
  NodeId reader(NodeId node) const { return graph_[node].readers.front(); }

  /// A routed sum, and its addition to the shared expert, wait for the addition to the residual.
  bool is_left_to_sum(NodeId node) const {
    if (is<Add>(node)) return is<RoutedSum>(input(node, 0)) && is_left_to_sum(input(node, 0));
    return is<RoutedSum>(node) && vanishes_into<Add>(node, 0) &&
           vanishes_into<Add>(reader(node), 1) && !is<RoutedSum>(input(reader(reader(node)), 0));
  }

  /// The node, and the later ones of its layer that `joins` accepts.
  template <class Joins>
  std::vector<NodeId> with_later(NodeId node, Joins joins) const {
    std::vector<NodeId> nodes{node};
    const auto is_in_layer = [&](NodeId other) {
      return other < std::ssize(graph_) && graph_[other].id.layer == graph_[node].id.layer;
    };
    for (NodeId other = node + 1; is_in_layer(other); ++other) {
      if (!is_planned_[other] && joins(other)) nodes.push_back(other);
    }
    return nodes;
  }

  Launch launch_at(NodeId node) const {
    if (is<Linear>(node)) {
      return {Kind::projections, with_later(node, [&](NodeId other) {
                return is<Linear, ScaledLinear>(other) && input(other, 0) == input(node, 0);
              })};
    }
    if (is<NormRope>(node)) {
      return {Kind::head_norms, with_later(node, [&](NodeId other) {
                return is<NormRope, LayerNormRope>(other) && is_ready(input(other, 0));
              })};
    }
    if (is<RegionScores>(node) && wanted_[node] != Wanted::all &&
        feeds_only<SelectRegions>(node, 0)) {
      return {Kind::selection, {node, reader(node)}};
    }
    if (is<SlidingAttention, SparseAttention>(node) && vanishes_into<HeadGate>(node, 0) &&
        is_ready(input(reader(node), 1))) {
      return {Kind::gated_attention, {node, reader(node)}};
    }
    if (is<TopExperts>(node)) {
      return pair_at(node, Kind::routing, [&](NodeId other) {
        return is<RouterWeights>(other) &&
               graph_[other].inputs == std::vector{input(node, 0), node} &&
               graph_[other].as<RouterWeights>()->bias.spec.name ==
                   graph_[node].as<TopExperts>()->bias.spec.name;
      });
    }
    if (is<ExpertLinear>(node)) return experts_at(node);
    return is<Add>(node) ? sum_at(node) : Launch{Kind::single, {node}};
  }

  template <class Joins>
  Launch pair_at(NodeId node, Kind kind, Joins joins) const {
    const std::vector<NodeId> nodes = with_later(node, joins);
    return nodes.size() > 1 ? Launch{kind, {node, nodes[1]}} : Launch{Kind::single, {node}};
  }

  Launch experts_at(NodeId gate) const {
    Launch pair = pair_at(gate, Kind::expert_pair, [&](NodeId other) {
      return is<ExpertLinear>(other) && graph_[other].inputs == graph_[gate].inputs &&
             graph_[other].row.shape == graph_[gate].row.shape;
    });
    const NodeId up = pair.nodes.back();
    if (!vanishes_into<SwiGlu>(gate, 0) || !vanishes_into<SwiGlu>(up, 1)) return pair;
    const NodeId act = reader(gate);
    if (reader(up) != act || !vanishes_into<ExpertLinear>(act, 0) ||
        input(reader(act), 1) != input(gate, 1)) {
      return pair;
    }
    return {Kind::expert_mlp, {gate, up, act, reader(act)}};
  }

  Launch sum_at(NodeId node) const {
    std::vector<NodeId> nodes{node};
    if (const NodeId update = input(node, 1); !is_ready(update)) {
      nodes = {input(update, 0), update, node};
    }
    const std::vector<NodeId>& readers = graph_[node].readers;
    const auto norm =
        std::ranges::find_if(readers, [&](NodeId other) { return is<RmsNorm, FinalNorm>(other); });
    if (norm != readers.end()) nodes.push_back(*norm);
    return {nodes.size() > 1 ? Kind::sum : Kind::single, nodes};
  }

  const ModelGraph& graph_;
  std::span<const Wanted> wanted_;
  std::vector<bool> is_planned_;
};

}  // namespace

std::vector<Launch> plan_launches(const ModelGraph& graph, std::span<const Wanted> wanted) {
  return FusionPlanner(graph, wanted).plan();
}

}  // namespace step5::cuda
