// Decoding at the release's geometry in NVFP4, with the experts on the host.
#include "fixtures/fixtures.hpp"
#include "golden/converter/convert.hpp"
#include "ref_cpu/base/error.hpp"
#include "ref_cpu/base/scratch.hpp"
#include "ref_cpu/checkpoint/shards.hpp"
#include "ref_cpu/formats/nvfp4.hpp"
#include "ref_cpu/vector/cpu.hpp"
#include "ref_cuda/cuda.hpp"
#include "ref_cuda/timings.hpp"
#include "tools/bench/bench.hpp"

namespace step5::bench {
namespace {

constexpr Index streaming_vram = Index{23} << 30;
/// The driver loads each kernel's code when it is first used.
constexpr Index kernel_code_bytes = Index{128} << 20;
constexpr Index steps_checked_on_cpu = 2;
constexpr Index prompt_tokens = 16;
constexpr Index generated_tokens = 256;
/// Few users can pin the release's experts, so that way gets a shorter run.
constexpr Index tokens_when_pinned = 32;

/// Gives each layer of a deep model the tensors of a shallow one's layer of the same kind. They
/// keep their own names, so an engine cannot tell that they are the same. Routers are the deep
/// model's own, or all layers would choose the same few experts and find them in the host's caches.
class RepeatedLayers : public WeightSource {
 public:
  RepeatedLayers(const Model& shallow, const Model& deep)
      : source_(shallow.source), routers_(deep.source) {
    const std::vector<LayerConfig>& kinds = shallow.config.layers;
    for (const LayerConfig& layer : deep.config.layers) {
      const auto alike = std::ranges::find_if(kinds, [&](const LayerConfig& kind) {
        return kind.moe == layer.moe && kind.full_attention == layer.full_attention;
      });
      stand_ins_.push_back(alike - kinds.begin());
    }
  }

  bool contains(const std::string& name) const override { return source_->contains(stored(name)); }
  void require(const TensorSpec& spec) const override { source_->require(stored(spec)); }
  Matrix read(const TensorSpec& spec, Index first_row, Index rows) const override {
    if (spec.name.ends_with(".moe.gate.weight") || spec.name.ends_with(".moe.router_bias"))
      return routers_->read(spec, first_row, rows);
    return source_->read(stored(spec), first_row, rows);
  }

 private:
  std::string stored(const std::string& name) const {
    constexpr std::string_view prefix = "model.layers.";
    if (!name.starts_with(prefix)) return name;
    std::size_t digits = 0;
    const Index layer = std::stol(name.substr(prefix.size()), &digits);
    return fmt::format("{}{}{}", prefix, stand_ins_.at(layer), name.substr(prefix.size() + digits));
  }
  TensorSpec stored(const TensorSpec& spec) const {
    return {stored(spec.name), spec.type, spec.shape};
  }

  std::shared_ptr<const WeightSource> source_;
  std::shared_ptr<const WeightSource> routers_;
  std::vector<Index> stand_ins_;
};

/// Runs whose every step must give the logits that the first one to take it got.
class Generation {
 public:
  explicit Generation(const Model& model)
      : model_(model),
        tokens_(random_tokens(model.config, default_seed, prompt_tokens + generated_tokens)) {
    const auto host = make_host_engine(model, cpu::evaluator());
    while (host->position() < steps_checked_on_cpu) feed(*host, 1);
  }

  std::vector<Measurement> measure(const std::string& name, cuda::Transfer transfer, Index steps,
                                   double least_speedup) {
    const double link = cuda::pinned_bytes_per_second();
    const auto engine = cuda::make_engine(
        model_, cuda::Dot16::probed,
        {.device_bytes = streaming_vram - cuda::device_bytes_in_use() - kernel_code_bytes,
         .transfer = transfer});
    const double loading = median_seconds(1, [&] { feed(*engine, 1); });
    while (engine->position() < steps_checked_on_cpu) feed(*engine, 1);
    engine->reset();
    const double prompt = median_seconds(1, [&] { feed(*engine, prompt_tokens); });

    const cuda::ExpertTraffic before = cuda::memory_use(*engine).value().experts;
    const Index on_host_before = cuda::misses_on_host(*engine);
    const double seconds = median_seconds(1, [&] {
      while (engine->position() < prompt_tokens + steps) feed(*engine, 1);
    });
    const cuda::ExpertTraffic after = cuda::memory_use(*engine).value().experts;

    const auto hits = static_cast<double>(after.hits - before.hits);
    const auto misses = static_cast<double>(after.misses - before.misses);
    const auto on_host = static_cast<double>(cuda::misses_on_host(*engine) - on_host_before);
    const Index matrix_values = model_.config.hidden * model_.config.expert_width;
    const Index matrix_bytes = matrix_values / 2 + matrix_values / nvfp4_block;
    const auto work = [&](const std::string& what) {
      return fmt::format("full, {}: {}", name, what);
    };
    return {
        {.work =
             work(fmt::format("{} tokens, {:.0f}% hits, {:.0f}% of misses on the host, {:.1f} GiB",
                              steps, 100 * hits / (hits + misses), 100 * on_host / misses,
                              static_cast<double>(cuda::device_bytes_in_use()) / 0x1p30)),
         .unit = "tokens/s",
         .ours = static_cast<double>(steps) / seconds,
         .peer = "the link, for every miss",
         .peers = static_cast<double>(steps) * link / (misses * static_cast<double>(matrix_bytes)),
         .least_speedup = least_speedup},
        {.work = work(fmt::format("first token after {}", prompt_tokens)),
         .unit = "s",
         .ours = prompt,
         .peers = NAN},
        {.work = work("loading and one step"), .unit = "s", .ours = loading, .peers = NAN}};
  }

 private:
  void feed(Engine& engine, Index count) {
    const std::vector<float> logits =
        engine.feed(std::span(tokens_).subspan(engine.position(), count));
    if (known_.try_emplace(engine.position(), logits).first->second != logits)
      throw EnvironmentError("streaming: the bits differ at position {}", engine.position() - 1);
  }

  const Model& model_;
  std::vector<Token> tokens_;
  std::map<Index, std::vector<float>> known_;  // logits, by the sequence's length
};

}  // namespace

std::vector<Measurement> expert_streaming() {
  const ScratchFolder folder;
  converter::convert("synth:wide", folder.path() / "wide", {converter::Recipe::all});
  const Model full = open_model("synth:full");
  Config config = full.config;
  config.has_nvfp4 = true;
  const Model model(
      "full in NVFP4", config,
      std::make_shared<RepeatedLayers>(open_checkpoint(folder.path() / "wide"), full));

  Generation generation(model);

  std::vector<Measurement> lines =
      generation.measure("staged", cuda::Transfer::staged, generated_tokens, 1);
  std::ranges::copy(generation.measure("pinned", cuda::Transfer::pinned, tokens_when_pinned, 1),
                    std::back_inserter(lines));
  return lines;
}

}  // namespace step5::bench
