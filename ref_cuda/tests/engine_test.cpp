#include "ref_cpu/base/scratch.hpp"
#include "ref_cpu/checkpoint/shards.hpp"
#include "ref_cpu/formats/numbers.hpp"
#include "ref_cpu/tests/support/nvfp4.hpp"
#include "ref_cpu/vector/cpu.hpp"
#include "ref_cuda/tests/support.hpp"

namespace step5::testing {
namespace {

using Passes = std::vector<Index>;

/// No width is a multiple of 8. Layer 0 has FP8 experts and layer 1 BF16 experts.
constexpr std::string_view ragged_config = R"({
  "hidden_size": 139, "intermediate_size": 75, "vocab_size": 301, "num_hidden_layers": 3,
  "max_position_embeddings": 1000, "rms_norm_eps": 1e-5, "sliding_window": 11,
  "num_attention_heads": 6, "num_attention_groups": 2, "head_dim": 20, "rope_theta": 10000,
  "layer_types": ["sliding_attention", "full_attention", "full_attention"],
  "partial_rotary_factors": [1.0, 0.3, 0.0], "swiglu_limits": 2.0, "swiglu_limits_shared": 1.5,
  "moe_layer_list": [0, 1], "moe_num_experts": 7, "moe_top_k": 3, "moe_intermediate_size": 133,
  "share_expert_dim": 19, "moe_router_scaling_factor": 3.0,
  "sparse_config": {"proxy_dim": 22, "sparse_indexer_num_heads": 6, "sparse_indexer_rope_dim": 6,
                    "region_block_size": 2, "topk": 5},
  "quantization_config": {"modules_to_not_convert": ["model.layers.1.moe.experts.w13_weight"]}
})";

/// Keeps all that it is given, in order: every tap of every `stride`-th position, and of `logits`
/// only a few.
class Recorder : public TapSink {
 public:
  explicit Recorder(Index stride = 1) : stride_(stride) {}

  bool wants(TapId tap, Index position) const override {
    return position % (tap.tap == Tap::logits ? 37 * stride_ : stride_) == 0;
  }
  void take(TapId tap, const Rows& rows) override { taken_.emplace_back(tap, rows); }

  /// Empty when both were given the same.
  std::string difference_from(const Recorder& expected, Nans nans = Nans::fail) const {
    if (taken_.empty() || taken_.size() != expected.taken_.size()) {
      return fmt::format("{} taps, expected {}", taken_.size(), expected.taken_.size());
    }
    for (std::size_t i = 0; i < taken_.size(); ++i) {
      const auto& [tap, rows] = expected.taken_[i];
      if (taken_[i].first != tap) return taken_[i].first.name() + ", expected " + tap.name();
      const std::string found = difference(taken_[i].second, rows, nans);
      if (!found.empty()) return tap.name() + ": " + found;
    }
    return "";
  }

 private:
  Index stride_;
  std::vector<std::pair<TapId, Rows>> taken_;
};

bool same_logits(const std::vector<float>& a, const std::vector<float>& b) {
  return std::ranges::all_of(a, is_finite) && std::ranges::equal(a, b, {}, bits_of, bits_of);
}

std::vector<Token> tokens_for(const Model& model, const Passes& passes) {
  return random_tokens(model.config, default_seed, std::reduce(passes.begin(), passes.end()));
}

/// Each split is run with taps, and then without them and with a call for each pass.
void check_engine(const Model& model, const std::vector<Passes>& splits, Index stride = 1) {
  const auto host = make_host_engine(model, cpu::evaluator());
  const std::array devices{cuda::make_engine(model, both_modes[0]),
                           cuda::make_engine(model, both_modes[1])};
  for (const Passes& passes : splits) {
    const std::vector<Token> tokens = tokens_for(model, passes);
    Recorder expected(stride);
    host->reset();
    const std::vector<float> logits = host->feed(tokens, passes, &expected);

    for (std::size_t i = 0; i < devices.size(); ++i) {
      INFO(model.name << ", " << name_of(both_modes.at(i)) << ", first pass " << passes[0]);
      Engine& device = *devices.at(i);
      Recorder got(stride);
      device.reset();
      CHECK(same_logits(device.feed(tokens, passes, &got), logits));
      CHECK_THAT(got.difference_from(expected), Catch::Equals(""));

      device.reset();
      std::vector<float> untapped;
      for (const Index pass : passes) {
        untapped = device.feed(std::span(tokens).subspan(device.position(), pass));
      }
      CHECK(same_logits(untapped, logits));
    }
  }
}

}  // namespace

TEST_CASE("every tap matches on a model of odd sizes") {
  check_engine(synthetic_model("odd", ragged_config, 3), {{1, 1, 9, 1, 70, 1, 67}});
}

TEST_CASE("every tap matches on an NVFP4 model", "[nvfp4]") {
  check_engine(in_nvfp4(blockable_model(3)), {{1, 1, 9, 1, 70, 1}});
}

TEST_CASE("every tap matches while decoding outgrows the caches", "[slow]") {
  check_engine(synthetic_model("odd", ragged_config, 3), {prefill_then_decode(300, 0), {300}}, 3);
}

TEST_CASE("every tap matches on mini and mini-bf16, for any split", "[slow]") {
  check_engine(fixture_model(GENERATE("mini", "mini-bf16")),
               {{100}, prefill_then_decode(100, 84), {1, 7, 8, 24, 1, 59}, {39, 400, 1}});
}

TEST_CASE("every tap matches on a written-out checkpoint", "[slow]") {
  for (const std::string_view config : {ragged_config, fixture_config("mini")}) {
    const ScratchFolder folder;
    write_synthetic(config, 2, folder.path());
    check_engine(open_checkpoint(folder.path()), {prefill_then_decode(50, 47)});
  }
}

TEST_CASE("every tap matches on long, where regions are dropped", "[slow]") {
  check_engine(fixture_model("long"), {{4400, 1, 1}, {3000, 1102, 1, 1, 1, 1, 20}});
}

TEST_CASE("every tap matches at the release's widths", "[slow][wide]") {
  check_engine(fixture_model("wide"), {{530, 1, 1}}, 3);
}

TEST_CASE("the split changes no logit at the release's widths past 4,104 tokens", "[slow][wide]") {
  const Model model = fixture_model("wide");
  const auto engine = cuda::make_engine(model);
  const std::vector<Token> tokens = tokens_for(model, {4500});
  const std::vector<float> whole = engine->feed(tokens);
  engine->reset();
  CHECK(same_logits(engine->feed(tokens, Passes{9, 500, 1000, 2980, 10, 1}), whole));
}

TEST_CASE("a score that is not finite is the CPU's error, after the CPU's taps") {
  const Model sound = synthetic_model("odd", ragged_config, 3);
  const auto poison = [](Index element, float value) {
    return element == 5 ? canonical_nan() : value;
  };
  const std::string tensor = GENERATE("model.layers.1.moe.router_bias",
                                      "model.layers.1.self_attn.sparse_indexer_w.weight");
  const Model model(
      "poisoned", sound.config,
      std::make_shared<EditedWeights>(
          *sound.source, std::map<std::string, EditedWeights::Edit>{{tensor, poison}}));
  const Passes passes{1, 20, 1};
  const std::vector<Token> tokens = tokens_for(model, passes);
  Recorder expected;
  const std::string error =
      refusal([&] { make_host_engine(model, cpu::evaluator())->feed(tokens, passes, &expected); });
  REQUIRE_THAT(error, Catch::Contains("is not finite"));

  const auto engine = cuda::make_engine(model);
  CHECK(refusal([&] { engine->feed(tokens, passes); }) == error);
  engine->reset();
  Recorder got;
  CHECK(refusal([&] { engine->feed(tokens, passes, &got); }) == error);
  CHECK_THAT(got.difference_from(expected, Nans::must_match), Catch::Equals(""));
}

TEST_CASE("a weight that does not fit is a failure of the environment", "[slow]") {
  const Embed terabytes{loose_weight("table", DType::bf16, {Index{1} << 24, Index{1} << 18})};
  const Rows token({0}, 1);
  const Evaluator evaluate = cuda::evaluator();
  CHECK_THROWS_MATCHES(evaluate(terabytes, {&token}), EnvironmentError,
                       Catch::Predicate<EnvironmentError>([](const EnvironmentError& error) {
                         return std::string_view(error.what()).starts_with("cuda: out of device");
                       }));
  CHECK(evaluate(Add{}, {&token, &token}).size() == 1);
}

}  // namespace step5::testing
