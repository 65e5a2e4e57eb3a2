// Where weights, caches and residuals are kept changes no bit.
#include <set>

#include "ref_cpu/base/scratch.hpp"
#include "ref_cpu/checkpoint/shards.hpp"
#include "ref_cpu/tests/support/nvfp4.hpp"
#include "ref_cuda/engine/host_share.hpp"
#include "ref_cuda/tests/runs.hpp"

namespace step5::testing {
namespace {

using cuda::MemoryOptions;
using cuda::Residence;
using cuda::Transfer;

const Passes mixed_passes{21, 1, 1, 5, 1};

/// Feeds the passes one call at a time, and compares every tap with the CPU's.
cuda::MemoryUse check_placement(const Model& model, const MemoryOptions& options,
                                const Passes& passes = mixed_passes) {
  const auto host = make_host_engine(model, cpu::evaluator());
  const auto device = cuda::make_engine(model, cuda::Dot16::probed, options);
  const std::vector<Token> tokens = tokens_for(model, passes);
  Recorder expected;
  Recorder got;
  for (const Index pass : passes) {
    const auto next = std::span(tokens).subspan(host->position(), pass);
    CHECK(same_logits(device->feed(next, &got), host->feed(next, &expected)));
  }
  CHECK_THAT(got.difference_from(expected), Catch::Equals(""));
  return cuda::memory_use(*device).value();
}

/// Notes which experts of the stacks are read.
class WatchedWeights : public EditedWeights {
 public:
  explicit WatchedWeights(const WeightSource& base) : EditedWeights(base, {}) {}

  Matrix read(const TensorSpec& spec, Index first_row, Index rows) const override {
    if (spec.name.ends_with("0.moe.up_proj.weight")) {
      for (Index row = first_row; row < first_row + rows; ++row) {
        experts.insert(row / spec.shape[1]);
      }
    }
    return EditedWeights::read(spec, first_row, rows);
  }

  mutable std::set<Index> experts;
};

/// Keeps one tap of one layer.
class OneValue : public TapSink {
 public:
  explicit OneValue(TapId id) : id_(id) {}
  bool wants(TapId tap, Index /*position*/) const override { return tap == id_; }
  void take(TapId /*tap*/, const Rows& taken) override { rows.append(taken); }

  Rows rows;

 private:
  TapId id_;
};

}  // namespace

TEST_CASE("the number of expert slots changes no bit") {
  const Index slots = GENERATE(1, 2, 5, 100);
  for (const Model& model :
       {synthetic_model("odd", ragged_config, 3), in_nvfp4(blockable_model(3))}) {
    INFO(model.name << " with " << slots << " slots");
    const cuda::MemoryUse use = check_placement(model, {.expert_slots = slots});
    CHECK(use.weights == Residence::dense);
    CHECK(use.experts.misses > 0);
    if (slots == 1) CHECK(use.experts.hits == 0);
    if (slots < 100) continue;
    CHECK(use.experts.hits > 0);
    CHECK(use.experts.misses <= use.experts.slots);  // nothing was fetched twice
  }
}

TEST_CASE("experts are streamed from shards, pinned or staged, or generated", "[slow]") {
  for (const std::string_view config : {ragged_config, fixture_config("mini")}) {
    const ScratchFolder folder;
    write_synthetic(config, 2, folder.path());
    const Model model = open_checkpoint(folder.path());
    const auto pinned = check_placement(model, {.expert_slots = 9, .transfer = Transfer::pinned});
    const auto staged = check_placement(model, {.expert_slots = 9, .transfer = Transfer::staged});
    CHECK(pinned.experts.pinned);
    CHECK_FALSE(staged.experts.pinned);
    CHECK(pinned.experts.bytes == staged.experts.bytes);
    CHECK(pinned.experts.bytes > 0);
  }
  CHECK(check_placement(fixture_model("mini"), {.expert_slots = 9}).experts.bytes == 0);
}

TEST_CASE("in decode steps the host multiplies some of the missed NVFP4 experts") {
  const Index slots = GENERATE(3, 7, 18);
  for (const Model& model : {in_nvfp4(blockable_model(3)), in_nvfp4(packable_model(3))}) {
    INFO(model.name << " with " << slots << " slots");
    const auto host = make_host_engine(model, cpu::evaluator());
    const auto device = cuda::make_engine(model, cuda::Dot16::probed, {.expert_slots = slots});
    for (const Token token : tokens_for(model, {20}))
      CHECK(same_logits(device->feed({&token, 1}), host->feed({&token, 1})));
    CHECK(cuda::misses_on_host(*device) > 0);
    CHECK(cuda::misses_on_host(*device) < cuda::memory_use(*device).value().experts.misses);
  }
}

TEST_CASE("the host's share becomes the fastest one, and the device still gets some experts") {
  const int fastest = GENERATE(0, 3, cuda::ShareSearch::whole);
  cuda::ShareSearch search;
  std::vector<int> shares;
  for (int call = 0; call < 400; ++call) {
    shares.push_back(search.next());
    search.report(shares.back(), 1 + std::abs(shares.back() - fastest));
  }
  const auto late = std::span(shares).last(160);
  CHECK(std::ranges::count(late, fastest) >= 140);
  CHECK(std::ranges::min(late) < cuda::ShareSearch::whole);
}

TEST_CASE("keys and values on the host change no bit") {
  const Model model = GENERATE(synthetic_model("odd", ragged_config, 3), blockable_model(3));
  CHECK(check_placement(model, {.host_cache = true}, {1, 60, 1, 1, 30, 1}).peak_host_cache_bytes >
        0);
  CHECK(check_placement(model, {}).peak_host_cache_bytes == 0);
}

TEST_CASE("a smaller budget streams experts, then layers, and at last is refused", "[slow]") {
  const Model model = fixture_model("mini");
  const Passes passes{300, 1, 1};
  const std::vector<Token> tokens = tokens_for(model, passes);
  const std::vector<float> expected = make_host_engine(model, cpu::evaluator())->feed(tokens);
  const auto run_in = [&](Index mebibytes) {
    const auto engine = cuda::make_engine(model, cuda::Dot16::probed, {mebibytes << 20});
    INFO(mebibytes << " MiB");
    const std::vector<float> logits = engine->feed(tokens, passes);
    CHECK(same_logits(logits, expected));
    return cuda::memory_use(*engine).value().weights;
  };
  std::set<Residence> seen;
  for (Index mebibytes = 100; mebibytes <= 300; mebibytes += 20) seen.insert(run_in(mebibytes));
  CHECK(seen.size() == 3);
  CHECK_THROWS_WITH(run_in(20), Catch::StartsWith("cuda: out of device memory"));
}

TEST_CASE("caches move to the host when the sequence outgrows the budget", "[slow]") {
  const Model model = fixture_model("long");
  const std::vector<Token> tokens = tokens_for(model, {80'000});
  const auto engine =
      cuda::make_engine(model, cuda::Dot16::probed, {Index{300} << 20, GENERATE(0, 30)});
  std::vector<float> logits = engine->feed(std::span(tokens).first(100));
  CHECK(cuda::memory_use(*engine).value().peak_host_cache_bytes == 0);
  while (engine->position() < std::ssize(tokens)) {
    logits = engine->feed(std::span(tokens).subspan(engine->position(), 100));
  }
  CHECK(cuda::memory_use(*engine).value().peak_host_cache_bytes > 0);
  CHECK(same_logits(logits, cuda::make_engine(model)->feed(tokens)));
}

TEST_CASE("a whole run reads only the experts that are used, and resumes at any layer") {
  const Model sound = synthetic_model("odd", ragged_config, 3);
  const auto watched = std::make_shared<WatchedWeights>(*sound.source);
  const Model model("watched", sound.config, watched);
  const auto engine = cuda::make_engine(model);
  OneValue ids({0, Tap::router_ids});
  engine->run_whole(tokens_for(model, {1}), Passes{1}, &ids);
  CHECK(watched->experts == std::set<Index>(ids.rows.values().begin(), ids.rows.values().end()));

  const std::vector<Token> tokens = tokens_for(model, mixed_passes);
  const std::vector<float> expected = make_host_engine(sound, cpu::evaluator())->feed(tokens);
  for (Index layer = 1; layer <= std::ssize(model.layers); ++layer) {
    OneValue out({layer - 1, Tap::out});
    CHECK(same_logits(engine->run_whole(tokens, mixed_passes, &out), expected));
    const Resumption from{layer, [&](const Positions& rows) { return out.rows.select(rows); }};
    CHECK(same_logits(engine->run_whole(tokens, Passes{3, 26}, nullptr, from), expected));
  }
  CHECK(same_logits(engine->feed(tokens), expected));
}

TEST_CASE("a NaN among a streamed expert's block scales is the CPU's error") {
  const Model model = in_nvfp4(blockable_model(3));
  auto& stored =
      const_cast<QuantizedWeights&>(dynamic_cast<const QuantizedWeights&>(*model.source));
  for (auto& [name, bytes] : stored.tensors) {
    if (name.ends_with("moe.down_proj.weight_scale")) std::ranges::fill(bytes, std::byte{0x7F});
  }
  const std::vector<Token> tokens = tokens_for(model, {1});
  const auto engine =
      cuda::make_engine(model, cuda::Dot16::probed, {.expert_slots = GENERATE(0, 3, 100)});
  for (int attempt = 0; attempt < 2; ++attempt) {
    engine->reset();
    CHECK_THAT(refusal([&] { engine->feed(tokens); }),
               Catch::Contains("expert_out: tensor") && Catch::Contains("has NaN in row"));
  }
}

}  // namespace step5::testing
