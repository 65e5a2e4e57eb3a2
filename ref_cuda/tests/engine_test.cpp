#include "ref_cpu/base/scratch.hpp"
#include "ref_cpu/checkpoint/shards.hpp"
#include "ref_cpu/formats/numbers.hpp"
#include "ref_cpu/tests/support/detours.hpp"
#include "ref_cpu/tests/support/nvfp4.hpp"
#include "ref_cuda/engine/device_ops.hpp"
#include "ref_cuda/tests/runs.hpp"

namespace step5::testing {
namespace {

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

// Under racecheck a pass takes seconds, so this is the one case that is not tagged [slow]. Without
// taps all is fused. The prefill has too many rows for a decode step's kernels, and in the first
// model drops regions. The second has widths that allow wide accesses.
TEST_CASE("a fused prefill and a decode step give the CPU's logits") {
  const Model model =
      GENERATE(synthetic_model("odd", ragged_config, 3), in_nvfp4(blockable_model(3)));
  const auto host = make_host_engine(model, cpu::evaluator());
  const auto device = cuda::make_engine(model);
  const Passes passes{19, 1};
  const std::vector<Token> tokens = tokens_for(model, passes);
  for (const Index pass : passes) {
    INFO(model.name << ", a pass of " << pass);
    const auto next = std::span(tokens).subspan(host->position(), pass);
    CHECK(same_logits(device->feed(next), host->feed(next)));
  }
}

TEST_CASE("every tap matches on a model of odd sizes", "[slow]") {
  check_engine(synthetic_model("odd", ragged_config, 3), {{1, 1, 9, 1, 70, 1, 67}});
}

TEST_CASE("drafts that are rolled back, and other sequences in between, change no bit", "[slow]") {
  const Model model = synthetic_model("odd", ragged_config, 3);
  check_detours(*cuda::make_engine(model), *make_host_engine(model, cpu::evaluator()), 150);
}

TEST_CASE("every tap matches with the indexer disabled", "[slow]") {
  std::string config(ragged_config);
  config.insert(config.find("\"proxy_dim"), R"("enabled": false, )");
  check_engine(synthetic_model("dense", config, 3), {{1, 70, 1, 200, 1}});
}

TEST_CASE("an op without a kernel can be left to the host") {
  cuda::DeviceOps ops(false);
  Rows x({3, 5}, 8);
  std::iota(x.values().begin(), x.values().end(), -7.0F);
  const cuda::Tensor given = upload(ops.stream(), x, DType::bf16);
  const cuda::Tensor y = ops.on_host(SwiGlu{5}, std::array{&given, &given}, DType::bf16);
  CHECK(difference(download(ops.stream(), y), download(ops.stream(), ops(SwiGlu{5}, given, given)))
            .empty());
}

TEST_CASE("every tap matches on an NVFP4 model", "[slow][nvfp4]") {
  check_engine(in_nvfp4(blockable_model(3)), {{1, 1, 9, 1, 70, 1}});
}

TEST_CASE("each tap alone matches, whatever is fused around it", "[slow]") {
  class OneTap : public Recorder {
   public:
    explicit OneTap(Tap tap) : tap_(tap) {}
    bool wants(TapId id, Index position) const override {
      return id.tap == tap_ && position % 3 == 0;
    }

   private:
    Tap tap_;
  };
  const Model model = synthetic_model("odd", ragged_config, 3);
  const Passes passes{19};
  const std::vector<Token> tokens = tokens_for(model, passes);
  const auto device = cuda::make_engine(model);
  for (int tap = 0; tap <= static_cast<int>(Tap::logits); ++tap) {
    INFO(step5::name_of(static_cast<Tap>(tap)));
    OneTap expected(static_cast<Tap>(tap));
    OneTap got(static_cast<Tap>(tap));
    device->reset();
    CHECK(same_logits(device->feed(tokens, &got),
                      make_host_engine(model, cpu::evaluator())->feed(tokens, &expected)));
    CHECK_THAT(got.difference_from(expected), Catch::Equals(""));
  }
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

TEST_CASE("a score that is not finite is the CPU's error, after the CPU's taps", "[slow]") {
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
