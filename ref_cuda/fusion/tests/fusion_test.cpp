#include "ref_cuda/fusion/fusion.hpp"

#include <fmt/format.h>

#include <catch2/catch.hpp>
#include <random>

#include "fixtures/fixtures.hpp"

namespace step5::cuda {
namespace {

ModelGraph layer_of(const Model& model, Index layer) {
  return slice_of(graph_of(model, 0),
                  [&](const ModelNode& node) { return node.id.layer == layer; });
}

/// Such as "attn_norm; q_proj+k_proj".
std::string planned(const ModelGraph& graph, const std::map<Tap, Wanted>& tapped = {}) {
  std::vector<Wanted> wanted;
  for (const ModelNode& node : graph) {
    wanted.push_back(tapped.contains(node.id.tap) ? tapped.at(node.id.tap) : Wanted::none);
  }
  std::vector<std::string> launches;
  for (const Launch& launch : plan_launches(graph, wanted)) {
    std::vector<std::string_view> names;
    for (const NodeId node : launch.nodes) names.push_back(name_of(graph[node].id.tap));
    launches.push_back(fmt::format("{}", fmt::join(names, "+")));
  }
  return fmt::format("{}", fmt::join(launches, "; "));
}

/// Those of a launch's nodes that get no result of their own.
std::vector<NodeId> unstored(const ModelGraph& graph, const Launch& launch) {
  using enum Launch::Kind;
  if (launch.kind == selection || launch.kind == gated_attention) return {launch.nodes[0]};
  if (launch.kind == expert_mlp) return {launch.nodes.begin(), launch.nodes.end() - 1};
  const bool is_routed = launch.kind == sum && graph[launch.nodes[0]].as<RoutedSum>() != nullptr;
  return is_routed ? std::vector{launch.nodes[0], launch.nodes[1]} : std::vector<NodeId>();
}

void check_can_run(const ModelGraph& graph, const std::vector<Wanted>& wanted) {
  std::set<NodeId> stored{tokens_node};
  std::vector<int> uses(graph.size());
  for (const Launch& launch : plan_launches(graph, wanted)) {
    for (const NodeId node : launch.nodes) {
      ++uses[node];
      const auto is_at_hand = [&](NodeId input) {
        return stored.contains(input) || std::ranges::count(launch.nodes, input) > 0;
      };
      REQUIRE(std::ranges::all_of(graph[node].inputs, is_at_hand));
      REQUIRE((wanted[node] == Wanted::none || launch.turn <= node));
    }
    stored.insert(launch.nodes.begin(), launch.nodes.end());
    for (const NodeId node : unstored(graph, launch)) {
      stored.erase(node);
      REQUIRE(wanted[node] <=
              (launch.kind == Launch::Kind::selection ? Wanted::some : Wanted::none));
    }
  }
  REQUIRE(uses == std::vector(graph.size(), 1));
}

TEST_CASE("an untapped layer takes few launches") {
  const Model model = fixture_model("mini");
  CHECK(planned(layer_of(model, 3)) ==
        "attn_norm; "
        "q_proj+k_proj+v_proj+g_proj+index_q_proj+index_k_proj+index_z+index_weights; "
        "q_rope+k_rope+index_q+index_k; summaries; region_scores+regions; attn_heads+attn_gated; "
        "attn_out; attn_residual+ffn_norm; router_logits; router_ids+router_weights; "
        "expert_gate+expert_up+expert_act+expert_out; shared_gate+shared_up; shared_act; "
        "shared_out; routed_out+ffn_out+out");
  CHECK_THAT(planned(graph_of(model, 0)), Catch::Contains("routed_out+ffn_out+out+attn_norm;") &&
                                              Catch::EndsWith("mlp_out; out+final_norm; logits"));
}

TEST_CASE("a wanted tap is not fused away") {
  const Model model = fixture_model("mini");
  const ModelGraph layer = layer_of(model, 3);
  using enum Wanted;
  CHECK_THAT(planned(layer, {{Tap::attn_heads, some}}), Catch::Contains("attn_heads; attn_gated"));
  CHECK_THAT(planned(layer, {{Tap::region_scores, some}}), Catch::Contains("scores+regions"));
  CHECK_THAT(planned(layer, {{Tap::region_scores, all}}), Catch::Contains("scores; regions"));
  CHECK_THAT(planned(layer, {{Tap::expert_up, some}}),
             Catch::Contains("expert_gate+expert_up; expert_act; expert_out;"));
  CHECK_THAT(planned(layer, {{Tap::ffn_out, some}}), Catch::EndsWith("shared_out; ffn_out; out"));
}

TEST_CASE("ops whose usual neighbours are missing run alone") {
  const Model model = fixture_model("mini");
  ModelGraph layer = layer_of(model, 3);
  const auto op_of = [&](Tap tap) -> Op& {
    return std::ranges::find(layer, TapId{3, tap}, &ModelNode::id)->op;
  };
  op_of(Tap::attn_gated) = SwiGlu{7};
  op_of(Tap::router_weights) = SwiGlu{7};
  op_of(Tap::out) = SwiGlu{7};
  CHECK_THAT(planned(layer), Catch::Contains("attn_heads; attn_gated") &&
                                 Catch::Contains("router_ids; router_weights") &&
                                 Catch::EndsWith("shared_out; ffn_out; out"));
}

TEST_CASE("every plan can be run, whatever is wanted and wherever the graph ends") {
  const Model model = fixture_model("mini");
  const ModelGraph whole = graph_of(model, 0);
  std::mt19937 random(1);
  for (int round = 0; round < 100; ++round) {
    const TapId last = whole[random() % whole.size()].id;
    const ModelGraph graph =
        slice_of(whole, [&](const ModelNode& node) { return node.id <= last; });
    std::vector<Wanted> wanted(graph.size());
    for (Wanted& each : wanted) each = static_cast<Wanted>(random() % 3 * (random() % 2));
    check_can_run(graph, wanted);
  }
}

}  // namespace
}  // namespace step5::cuda
