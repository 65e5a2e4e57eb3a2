// The detection matrix and the false-alarm runs, on a model small enough for every build. `step5
// matrix` does the same on `mini`.
#include <catch2/catch.hpp>

#include "conformance/backends.hpp"
#include "conformance/check.hpp"
#include "conformance/suites/matrix.hpp"
#include "golden/recorder.hpp"
#include "ref_cpu/base/scratch.hpp"
#include "ref_cpu/tests/support/nvfp4.hpp"
#include "ref_cpu/tests/support/parts.hpp"
#include "ref_cpu/tests/support/tiny.hpp"

namespace step5 {
namespace {

/// Dense and sliding, MoE and full, MoE and sliding, dense and full.
Model small_model(Seed seed) {
  const Json patch = R"({
    "num_hidden_layers": 4, "vocab_size": 512, "intermediate_size": 256,
    "num_attention_heads": 4, "num_sliding_attention_heads": 4, "head_dim": 48,
    "head_dim_full_attention": null, "head_dim_sliding_attention": null,
    "attention_other_setting": null, "sliding_window": 12,
    "layer_types": ["sliding_attention", "full_attention", "sliding_attention", "full_attention"],
    "partial_rotary_factors": [1.0, 0.3333333333333333, 1.0, 0.3333333333333333],
    "rope_theta": [1e4, 1e7, 1e4, 1e7], "moe_layer_list": [1, 2], "moe_layers_enum": null,
    "moe_intermediate_size": 160, "share_expert_dim": 32, "moe_num_experts": 12, "moe_top_k": 3,
    "num_experts_per_tok": 3,
    "sparse_config": {"proxy_dim": 64, "sparse_indexer_num_heads": 4, "topk": 2}
  })"_json;
  return synthetic_model("small:" + std::to_string(seed), testing::patched_mini(patch), seed);
}

std::string told(const Sighting& sighting) {
  return sighting.first ? finding_text(*sighting.first) : "nothing was found";
}

}  // namespace

TEST_CASE("with all taps, every catalogued and local fault is pinpointed") {
  const Model model = small_model(1);
  const Trial trial(model, 64, port::random_style(2), 1);
  const DetectionMatrix matrix(trial);
  std::vector<Detection> rows;
  for (const Fault& fault : catalogue()) {
    if (!fault.id.starts_with("mtp-") && !fault.id.starts_with("vision-"))
      rows.push_back(matrix.seed(fault, false));
  }
  for (const port::LocalFault& fault : port::local_faults(trial.graph()))
    rows.push_back(matrix.seed(fault, false));
  for (const Detection& row : rows) {
    INFO(row.name << ": " << told(row.with_all_taps));
    // The next test has NVFP4 weights.
    CHECK((row.name.starts_with("nvfp4-") ? !row.tap : row.is_pinpointed()));
  }
}

TEST_CASE("with all taps, the faults of the stages and of the tower are pinpointed") {
  const auto [prefix, model] = GENERATE(std::pair("mtp-", testing::odd_stages(1)),
                                        std::pair("vision-", testing::odd_tower(1, 4)));
  const Trial trial(
      model, 16, {.keeps_fp32_angles = true, .rounds_before_bias = true, .shifts_stages = true}, 1);
  const DetectionMatrix matrix(trial);
  for (const Fault& fault : catalogue()) {
    if (!fault.id.starts_with(prefix)) continue;
    const Detection row = matrix.seed(fault, false);
    INFO(row.name << ": " << told(row.with_all_taps));
    CHECK(row.is_pinpointed());
  }
}

TEST_CASE("correct stages and towers raise no alarm, in any reading of their freedoms") {
  for (Seed seed = 1; seed <= 2; ++seed) {
    for (const Model& model : {testing::odd_stages(seed), testing::odd_tower(seed, 4)}) {
      const CorrectRun run = try_correct_port(model, 10, seed);
      INFO(run.description << "\n" << run.alarm);
      CHECK(run.worst == Verdict::conformant);
    }
  }
}

TEST_CASE("an NVFP4 port passes, and one that misreads the format is named") {
  const Model model = testing::in_nvfp4(small_model(8));
  const Trial trial(model, 32, port::random_style(8), 8);
  CHECK(trial.check(trial.run(), port::any_tap).verdict == Verdict::conformant);
  const DetectionMatrix matrix(trial);
  for (const char* id : {"nvfp4-nibbles-swapped", "nvfp4-scale-inverted", "activations-nvfp4"}) {
    const Detection row = matrix.seed(fault_named(id), false);
    INFO(id << ": " << told(row.with_all_taps));
    CHECK(row.is_pinpointed());
  }
}

TEST_CASE("with layer outputs only, wrong faults are named in their layer") {
  const Model model = small_model(2);
  const Trial trial(model, 64, port::random_style(3), 2);
  const DetectionMatrix matrix(trial);
  for (const char* id : {"window-off-by-one", "rope-full-span", "score-no-relu", "regions-tie-high",
                         "swiglu-no-clamp", "router-bias-ignored", "shared-scaled"}) {
    const Detection row = matrix.seed(fault_named(id));
    INFO(id << ": " << told(row.with_layer_outputs));
    REQUIRE(row.is_in_right_layer());
    CHECK(std::ranges::count(row.with_layer_outputs.first->causes, row.fault) == 1);
  }
}

TEST_CASE("two faults in one op are both named") {
  const Model model = small_model(7);
  const Trial trial(model, 32, port::random_style(7), 7);
  const Fault& earlier = fault_named("norm-weight-bf16");
  const Fault& later = fault_named("rope-interleaved");
  const Variant two{earlier.variants[1].taps, [&](oracle::Recipe& recipe, const Site& site) {
                      later.variants.front().apply(recipe, site);
                      return earlier.variants[1].apply(recipe, site);
                    }};
  const Report report = trial.check(trial.run({&two}), port::any_tap);
  REQUIRE(report.verdict == Verdict::wrong);
  CHECK(report.findings.front().causes == std::vector{&earlier});
  CHECK(report.first()->causes == std::vector{&later});
  CHECK(report.first()->on_top_of == std::vector{&earlier});

  // The same without the earlier taps, where the milder one shows alone.
  const TapId id = report.first()->id;
  const auto op_alone = [&](TapId each) { return each == id || each == TapId{0, Tap::q_proj}; };
  const Report alone = trial.check(trial.run({&two}), op_alone);
  REQUIRE(alone.first()->id == id);
  CHECK(alone.first()->causes == std::vector{&later});
  CHECK(alone.first()->on_top_of == std::vector{&earlier});
}

TEST_CASE("a mild cause does not excuse a wrong row that its sample left out") {
  const Model model = small_model(9);
  const Trial trial(model, 128, port::random_style(9), 9);
  const port::Run rounded = trial.run({&fault_named("residual-bf16").variants.front()});
  const TapId id{0, Tap::attn_residual};
  const auto check_with = [&](float value, const port::TapFilter& keeps) {
    port::Run values = rounded;
    values[trial.graph().find(id)][1][3] = value;
    return trial.check(values, keeps);
  };
  const auto with_inputs = [&](TapId each) { return each <= id; };
  const auto alone = [&](TapId each) { return each == id; };
  REQUIRE(trial.check(rounded, with_inputs).verdict == Verdict::approximate);

  for (const Report& report : {check_with(64, with_inputs), check_with(NAN, with_inputs),
                               check_with(64, alone), check_with(NAN, alone)}) {
    REQUIRE(report.verdict == Verdict::wrong);
    CHECK(report.first()->id == id);
    CHECK(report.first()->positions == Positions{1});
  }
}

TEST_CASE("correct ports raise no alarm, though their choices flip") {
  Index expert_flips = 0;
  Index region_flips = 0;
  for (Seed seed = 1; seed <= 24; ++seed) {
    const CorrectRun run = try_correct_port(small_model(seed), 160, seed);
    INFO(run.description << "\n" << run.alarm);
    CHECK(run.worst == Verdict::conformant);
    expert_flips += run.expert_flips;
    region_flips += run.region_flips;
  }
  CHECK(expert_flips > 0);
  CHECK(region_flips > 0);
}

TEST_CASE("RoPE frequencies a few ulps off pass at long positions") {
  const Model model = small_model(3);
  const Trial trial(model, 1500, {.seed = 3, .rope_ulps = 9}, 3);
  const auto around_rope = [](TapId id) { return id.layer == 1 && id.tap <= Tap::index_k; };
  CHECK(trial.check(trial.run(), around_rope).verdict == Verdict::conformant);
}

TEST_CASE("FP32 and F16 ports are approximate, never wrong") {
  const Model model = small_model(4);
  for (const auto& [wide, narrow] :
       {std::pair(oracle::f32, oracle::f32), std::pair(oracle::f16, oracle::e4m3)}) {
    const Trial trial(model, 64, {.in_place_of_bf16 = wide, .in_place_of_e4m3 = narrow}, 4);
    const port::Run values = trial.run();
    CHECK(trial.check(values, port::any_tap).verdict == Verdict::approximate);
    CHECK(trial.check(values, port::layer_output).verdict == Verdict::approximate);
  }
}

TEST_CASE("the oracle accepts the reference, which shares no arithmetic with it") {
  for (const Model& model : {small_model(5), synthetic_model("odd", testing::odd_config(), 5)}) {
    const ScratchFolder folder;
    const Path path = folder.path() / "own.safetensors";
    const std::vector<Token> tokens = random_tokens(model.config, 5, 170);
    Recorder recorder(model.config, tokens, {}, path);
    recorder.finish(make_engine(Backend::cpu, model)->feed(tokens, &recorder));
    const Trace trace(path, model.config);
    CHECK(check(model, trace, {.coverage = false}).verdict == Verdict::exact);
    CHECK(check(model, trace, {.tries_exact = false, .coverage = false}).verdict ==
          Verdict::conformant);
  }
}

TEST_CASE("one element off by a tenth of its row's RMS is wrong at that tap and position") {
  const Model model = small_model(6);
  const Trial trial(model, 40, port::random_style(6), 6);
  const port::Run correct = trial.run();
  for (NodeId node = 0; node < trial.graph().size(); ++node) {
    const TapId id = trial.graph()[node].id;
    if (type_of(id.tap) == DType::i32 || id.layer == 0 || id.layer == 2) continue;
    port::Run values = correct;
    const Index row = values[node].size() - 1;
    const auto column = static_cast<Index>(random_bits(6, node) % 3);
    port::nudge(id.tap, values[node][row], column);
    const Report report = trial.check(values, port::any_tap);
    INFO(id.name());
    REQUIRE(report.verdict == Verdict::wrong);
    CHECK(report.first()->id == id);
    CHECK(report.first()->positions == Positions{values[node].position(row)});
  }
}

}  // namespace step5
