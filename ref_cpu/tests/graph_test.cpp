#include "ref_cpu/model/graph.hpp"

#include <catch2/catch.hpp>

#include "fixtures/fixtures.hpp"
#include "ref_cpu/vector/cpu.hpp"

namespace step5 {
namespace {

struct EveryTap : TapSink {
  bool wants(TapId /*tap*/, Index /*position*/) const override { return true; }
  void take(TapId tap, const Rows& rows) override { seen.emplace_back(tap, rows); }

  std::vector<std::pair<TapId, Rows>> seen;
};

TEST_CASE("the graph and the tap tables foretell what the engine computes") {
  const Model model = open_model("synth:mini:vocab_size=512");
  const Index tokens = 19;
  EveryTap sink;
  make_host_engine(model, cpu::evaluator())->feed(std::vector<Token>(tokens, 5), &sink);
  const ModelGraph graph = graph_of(model, tokens);
  REQUIRE(graph.size() == sink.seen.size());
  CHECK(std::ranges::is_sorted(graph, {}, &ModelNode::id));
  CHECK(std::ranges::equal(taps_of(model.config), graph, {}, {}, &ModelNode::id));
  for (std::size_t i = 0; i < graph.size(); ++i) {
    const auto& [id, rows] = sink.seen[i];
    INFO(id.name());
    CHECK(graph[i].id == id);
    CHECK(graph[i].row.width() == rows.width());
    CHECK(graph[i].row.shape == row_shape(model.config, id.tap, tokens));
    CHECK(row_count(model.config, id.tap, tokens) == rows.size());
    if (!is_float(graph[i].row.type)) continue;
    const Matrix stored = make_matrix(graph[i].row.type, rows.values(), rows.width());
    CHECK(std::ranges::equal(stored.floats(), rows.values()));
  }
}

TEST_CASE("the graph says which taps are looked back on, and which follow the slots") {
  const auto taps_that = [](bool (*test)(Tap)) {
    std::vector<Tap> taps = every_tap();
    std::erase_if(taps,
                  [&](Tap tap) { return !test(tap) || tap > Tap::logits; });  // the text model
    return taps;
  };
  using enum Tap;
  CHECK(taps_that(is_history) == std::vector{v_proj, k_rope, index_z, index_k, summaries});
  CHECK(taps_that(follows_slots) ==
        std::vector{router_weights, expert_gate, expert_up, expert_act, expert_out});
  CHECK(taps_that(is_layer_output) == std::vector{out, final_norm, logits});
  CHECK(taps_that(is_in_indexer) == std::vector{index_q_proj, index_k_proj, index_z, index_weights,
                                                index_q, index_k, summaries, region_scores,
                                                regions});
}

}  // namespace
}  // namespace step5
