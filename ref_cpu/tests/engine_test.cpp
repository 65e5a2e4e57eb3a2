#include <catch2/catch.hpp>

#include "ref_cpu/base/error.hpp"
#include "ref_cpu/base/parallel.hpp"
#include "ref_cpu/base/scratch.hpp"
#include "ref_cpu/checkpoint/shards.hpp"
#include "ref_cpu/formats/numbers.hpp"
#include "ref_cpu/scalar/scalar.hpp"
#include "ref_cpu/tests/support/detours.hpp"
#include "ref_cpu/tests/support/tiny.hpp"
#include "ref_cpu/vector/cpu.hpp"

namespace step5 {
namespace {

using testing::AllTaps;

AllTaps taps_of_run(const Model& model, const Evaluator& evaluate,
                    const std::vector<Index>& passes) {
  AllTaps taps;
  const Index count = std::reduce(passes.begin(), passes.end());
  make_host_engine(model, evaluate)->feed(random_tokens(model.config, 5, count), passes, &taps);
  return taps;
}

}  // namespace

// 170 tokens pass the window, a segment boundary and the point where regions are dropped.
TEST_CASE("no kernel, thread count, prefill split or reload changes a bit") {
  const Model model = synthetic_model("odd", testing::odd_config(), 3);
  const AllTaps reference = taps_of_run(model, scalar::evaluate, {170});
  REQUIRE(reference.bits.size() == taps_of(model.config).size());

  for (const cpu::PanelKernel* kernel : cpu::available_kernels()) {
    INFO(kernel->name);
    CHECK(reference.first_difference(taps_of_run(model, cpu::evaluator(*kernel), {170})).empty());
  }
  for (const int threads : {1, 2, 7}) {
    set_thread_count(threads);
    const std::vector<Index> passes = prefill_then_decode(170, 170 - 9 * threads, 8 + threads);
    CHECK(reference.first_difference(taps_of_run(model, cpu::evaluator(), passes)).empty());
  }
  set_thread_count(0);
  const std::vector<Index> one_by_one = prefill_then_decode(170, 0);
  CHECK(reference.first_difference(taps_of_run(model, scalar::evaluate, one_by_one)).empty());

  const ScratchFolder folder;
  write_synthetic(testing::odd_config(), 3, folder.path(), 100'000);
  const Model reloaded = open_checkpoint(folder.path());
  CHECK(reference.first_difference(taps_of_run(reloaded, cpu::evaluator(), {3, 167})).empty());
}

TEST_CASE("an engine continues a sequence, and starts again after reset") {
  const Model model = synthetic_model("odd", testing::odd_config(), 1);
  const std::vector<Token> tokens = random_tokens(model.config, 1, 20);
  const auto engine = make_host_engine(model, cpu::evaluator());
  const std::vector<float> at_once = engine->feed(tokens);
  CHECK(engine->feed(tokens) != at_once);

  engine->reset();
  engine->feed(std::span(tokens).first(11));
  CHECK_THROWS_WITH(engine->feed(std::vector<Token>{1, 333}),
                    "odd: token 333 at position 12 is outside the vocabulary, expected 0 to 332");
  CHECK(engine->feed(std::span(tokens).subspan(11)) == at_once);
}

TEST_CASE("drafts that are rolled back, and other sequences in between, change no bit") {
  const Model model = synthetic_model("odd", testing::odd_config(), 1);
  testing::check_detours(*make_host_engine(model, cpu::evaluator()),
                         *make_host_engine(model, cpu::evaluator()), 170);
}

TEST_CASE("a NaN behind the mask does not reach attention's result") {
  Rows q({5}, 16);
  Rows cache(position_range(0, 8), 16);
  std::ranges::fill(q.values(), 1.0F);
  std::ranges::fill(cache.values(), canonical_nan());
  for (const Index seen : {4, 5}) std::ranges::fill(cache[seen], 0.5F);
  for (const Evaluator& evaluate : {Evaluator(scalar::evaluate), cpu::evaluator()}) {
    const Rows y = evaluate(SlidingAttention{{1, 1, 16}, 2}, {&q, &cache, &cache});
    CHECK(std::ranges::count(y.values(), 0.5F) == 16);
  }
}

TEST_CASE("the query's own region is added, and position 4104 is the first to drop one") {
  const IndexerConfig indexer{.heads = {1, 1, 1}, .region = 8, .topk = 512};
  Rows scores({4103, 4104}, 513);
  scores[1][7] = -1;
  const Rows regions = scalar::apply(SelectRegions{indexer}, scores);
  CHECK(std::ranges::equal(regions[0], position_range(0, 513)));
  CHECK(regions[1][7] == 8);
  CHECK(regions[1][512] == 513);
}

TEST_CASE("a score that is not finite is an error") {
  const Model model = synthetic_model("odd", testing::odd_config(), 1);
  Rows logits({9}, model.config.experts);
  logits[0][2] = canonical_nan();
  CHECK_THROWS_WITH(scalar::apply(TopExperts{model.layers[0].router_bias, 3}, logits),
                    Catch::Contains("position 9 is not finite"));
}

TEST_CASE("the release's geometry has its traps") {
  const Model model = fixture_model("full");
  Index bytes = 0;
  for (const TensorSpec& spec : model.tensors) bytes += spec.bytes();
  CHECK(model.tensors.size() == 1986);
  CHECK(std::round(static_cast<double>(bytes) / 1e8) == 6324);
  CHECK(model.config.layers[91].full_attention);
  CHECK_FALSE(model.config.layers[91].moe);
  CHECK(model.config.layers[91].rope.span == 64);
  CHECK(model.layers[87].experts.down.is_fp8());
  CHECK_FALSE(model.layers[88].experts.down.is_fp8());
  CHECK(random_tokens(model.config, 1, 4) == std::vector<Token>{117650, 93728, 91504, 79602});
}

TEST_CASE("a config that contradicts itself is refused by name") {
  const auto [patch, message] = GENERATE(table<std::string, std::string>({
      {R"({"hidden_size": null})", "text_config.hidden_size is missing"},
      {R"({"hidden_size": -4})", "hidden_size is -4, expected an integer from 1"},
      {R"({"num_hidden_layers": 9})", "expected an entry for each of the 9 layers"},
      {R"({"num_attention_groups": 3})", "expected a divisor of num_attention_heads (8)"},
      {R"({"moe_layers_enum": "3,4"})", "expected the same layers as moe_layer_list"},
      {R"({"moe_layer_list": [8]})", "moe_layer_list[0] is 8, expected an integer from 0 to 7"},
      {R"({"moe_top_k": 25})", "moe_top_k is 25, expected an integer from 1 to 24"},
      {R"({"num_experts_per_tok": 4})", "expected 8 (moe_top_k)"},
      {R"({"head_dim": 128})", "head_dim_full_attention is 192, expected 128"},
      {R"({"rope_scaling": {"factor": 2.0}})", "rope_scaling.factor is 2.0, expected 1.0"},
      {R"({"sparse_config": {"num_provider_groups": 4}})", "expected 2 (num_attention_groups)"},
      {R"({"model_type": "llama"})", "expected step5, step5_text, step5_vl, step4 or step3p5v"},
  }));
  CHECK_THROWS_WITH(parse_config(testing::patched_mini(Json::parse(patch)), "config.json"),
                    Catch::StartsWith("config.json: ") && Catch::Contains(message));
}

TEST_CASE("the config's other spellings mean the same") {
  Json flat = Json::parse(fixture_config("mini"))["text_config"];
  flat.erase("moe_layer_list");
  flat["model_type"] = "step3p5v";
  flat["moe_layers_enum"] = "3, 4,5 ,6";
  const Config config = parse_config(flat.dump(), "config.json");
  for (Index layer = 0; layer < 8; ++layer)
    CHECK(config.layers[layer].moe == (layer >= 3 && layer <= 6));
}

}  // namespace step5
