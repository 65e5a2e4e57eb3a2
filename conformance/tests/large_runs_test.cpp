// Checks of runs that are too long or too large to compute whole.
#include <catch2/catch.hpp>

#include "conformance/backends.hpp"
#include "conformance/check.hpp"
#include "conformance/tests/sampled_run.hpp"
#include "ref_cpu/base/scratch.hpp"
#include "ref_cpu/tests/support/tiny.hpp"

namespace step5 {
namespace {

/// Notes the experts that are read, by stack.
class WatchedWeights : public WeightSource {
 public:
  explicit WatchedWeights(std::shared_ptr<const WeightSource> inner) : inner_(std::move(inner)) {}

  bool contains(const std::string& name) const override { return inner_->contains(name); }
  void require(const TensorSpec& spec) const override { inner_->require(spec); }
  Matrix read(const TensorSpec& spec, Index first_row, Index rows) const override {
    const std::lock_guard lock(mutex_);
    for (Index row = first_row; spec.shape.size() == 3 && row < first_row + rows; ++row) {
      experts[spec.name].insert(row / spec.shape[1]);
    }
    return inner_->read(spec, first_row, rows);
  }

  mutable std::map<std::string, std::set<Index>> experts;

 private:
  std::shared_ptr<const WeightSource> inner_;
  mutable std::mutex mutex_;
};

std::optional<Verdict> verdict_at(const Report& report, TapId id, Index rows) {
  const auto tap = std::ranges::find(report.taps, id, &TapResult::id);
  if (tap == report.taps.end() || tap->rows != rows || tap->across_gap) return std::nullopt;
  return tap->verdict;
}

}  // namespace

TEST_CASE("record and check read only the experts that are used") {
  const Model plain = synthetic_model("odd", testing::odd_config(), 2);
  const auto weights = std::make_shared<WatchedWeights>(plain.source);
  const Model model("watched", plain.config, weights);
  const ScratchFolder folder;
  const std::vector<Token> tokens{5, 77};
  Recorder recorder(model.config, tokens, {}, folder.path() / "trace");
  recorder.finish(make_engine(Backend::cpu, model)->run_whole(tokens, {{2}}, &recorder));

  const Trace trace(folder.path() / "trace", model.config);
  std::map<std::string, std::set<Index>> used;
  for (const Index layer : {0, 1}) {
    const Rows ids = trace.find({layer, Tap::router_ids})->read({0, 1});
    const auto& [gate, up, down] = model.layers[layer].experts;
    for (const ExpertStack& stack : {gate, up, down}) {
      for (const Weight& part : {stack.values, stack.scales}) {
        if (part) used[part.spec.name].insert(ids.values().begin(), ids.values().end());
      }
      REQUIRE(std::ssize(used[stack.values.spec.name]) < model.config.experts);
    }
  }
  CHECK(std::exchange(weights->experts, {}) == used);
  for (const bool tries_exact : {true, false}) {
    CHECK(check(model, trace, {.tries_exact = tries_exact}).verdict <= Verdict::conformant);
    CHECK(std::exchange(weights->experts, {}) == used);
  }
}

TEST_CASE("sampled rows of a long context are judged from their histories") {
  const Json patch = R"({"num_hidden_layers": 1, "layer_types": ["full_attention"],
    "partial_rotary_factors": [0.5], "moe_layer_list": [0], "max_position_embeddings": 200000})"_json;
  Json config = Json::parse(testing::odd_config());
  config["text_config"].merge_patch(patch);
  config.erase("quantization_config");
  Model model = synthetic_model("one layer", config.dump(), 1);
  const Index tokens = 120'000;  // more history than coverage may read
  Positions rows{118'000, tokens - 1};
  const ScratchFolder folder;
  const auto check_run = [&](const Evaluator& evaluate) {
    testing::record_sampled(model, tokens, rows, evaluate, folder.path() / "trace");
    return check(model, Trace(folder.path() / "trace", model.config), {.fills_gaps = false});
  };

  const Evaluator cpu = make_evaluator(Backend::cpu);
  const Report report = check_run(cpu);
  CHECK(report.verdict == Verdict::exact);
  for (const Tap tap : {Tap::k_rope, Tap::region_scores, Tap::regions, Tap::attn_heads}) {
    CHECK(verdict_at(report, {0, tap}, 2) == Verdict::exact);
  }
  CHECK(verdict_at(report, {0, Tap::summaries}, tokens / 8) == Verdict::exact);
  CHECK(std::ranges::any_of(*report.blind_spots, [](const BlindSpot& spot) {
    return spot.reason.find("so long a history") != std::string::npos;
  }));

  // Only the early row is dense, so trying the fault on the whole history would leave it unnamed.
  rows = {300, tokens - 1};
  const Report dense = check_run([&](const Op& op, const Inputs& inputs) {
    const auto* sparse = std::get_if<SparseAttention>(&op);
    if (sparse == nullptr) return cpu(op, inputs);
    return cpu(SlidingAttention{sparse->heads, 301}, {inputs[0], inputs[1], inputs[2]});
  });
  REQUIRE(dense.findings.size() == 1);
  CHECK(dense.findings.front().positions == rows);
  CHECK(dense.findings.front().causes == std::vector{&fault_named("dense-past-topk")});

  // With wider heads, the history of a late row is too long to try that fault at all.
  config["text_config"]["head_dim"] = 144;
  model = synthetic_model("wider heads", config.dump(), 1);
  rows = {118'000, tokens - 1};
  const Report faulty = check_run([&](const Op& op, const Inputs& inputs) {
    Rows result = cpu(op, inputs);
    if (std::holds_alternative<SparseAttention>(op)) result.at(tokens - 1)[7] = 4;
    return result;
  });
  REQUIRE(faulty.findings.size() == 1);
  CHECK(faulty.findings.front().id == TapId{0, Tap::attn_heads});
  CHECK(faulty.findings.front().positions == Positions{tokens - 1});
  CHECK_THAT(faulty.findings.front().pattern.back(),
             Catch::StartsWith("dense-past-topk was not tried"));
}

}  // namespace step5
