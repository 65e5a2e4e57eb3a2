// Decoding at the release's geometry in NVFP4, with the experts on the host.
#include "fixtures/fixtures.hpp"
#include "golden/converter/convert.hpp"
#include "ref_cpu/base/error.hpp"
#include "ref_cpu/base/scratch.hpp"
#include "ref_cpu/checkpoint/shards.hpp"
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
constexpr Index warming_steps = 4;

/// Gives each layer of a deep model the tensors of a shallow one's layer of the same kind. They
/// keep their own names, so an engine cannot tell that they are the same.
class RepeatedLayers : public WeightSource {
 public:
  RepeatedLayers(const Model& shallow, const Config& deep) : source_(shallow.source) {
    const std::vector<LayerConfig>& kinds = shallow.config.layers;
    for (const LayerConfig& layer : deep.layers) {
      const auto alike = std::ranges::find_if(kinds, [&](const LayerConfig& kind) {
        return kind.moe == layer.moe && kind.full_attention == layer.full_attention;
      });
      stand_ins_.push_back(alike - kinds.begin());
    }
  }

  bool contains(const std::string& name) const override { return source_->contains(stored(name)); }
  void require(const TensorSpec& spec) const override { source_->require(stored(spec)); }
  Matrix read(const TensorSpec& spec, Index first_row, Index rows) const override {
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
  std::vector<Index> stand_ins_;
};

using StepLogits = std::vector<std::vector<float>>;

/// Each step's logits must be those in `known`, which grows by the steps that it lacks.
void measure_streaming(const Model& model, const std::string& name, cuda::MemoryOptions options,
                       StepLogits& known, std::vector<Measurement>& results) {
  const double link = cuda::pinned_bytes_per_second();
  options.device_bytes = streaming_vram - cuda::device_bytes_in_use() - kernel_code_bytes;
  const auto engine = cuda::make_engine(model, cuda::Dot16::probed, options);
  const std::vector<Token> tokens =
      random_tokens(model.config, default_seed, warming_steps + repeats);
  const auto step = [&] {
    const Index position = engine->position();
    const std::vector<float> logits = engine->feed(std::span(tokens).subspan(position, 1));
    if (position == std::ssize(known)) known.push_back(logits);
    if (logits != known[position]) throw EnvironmentError("{}: the bits differ", name);
  };

  while (engine->position() < warming_steps) step();
  const cuda::ExpertTraffic before = cuda::memory_use(*engine).value().experts;
  const double seconds = median_seconds(1, [&] {
    while (engine->position() < std::ssize(tokens)) step();
  });
  const cuda::ExpertTraffic after = cuda::memory_use(*engine).value().experts;

  const auto moved = static_cast<double>(after.bytes - before.bytes);
  const auto hits = static_cast<double>(after.hits - before.hits);
  const double hit_rate = hits / (hits + static_cast<double>(after.misses - before.misses));
  const std::string peer = "one pinned copy";
  results.push_back(
      {.work = fmt::format("full, {}: {:.0f}% hits in {:.1f} GiB", name, 100 * hit_rate,
                           static_cast<double>(cuda::device_bytes_in_use()) / 0x1p30),
       .unit = "GB/s",
       .ours = moved / seconds / 1e9,
       .peer = peer,
       .peers = link / 1e9,
       .least_speedup = options.transfer == cuda::Transfer::pinned ? 0.8 : NAN});
  results.push_back({fmt::format("full, {}: decode", name), "tokens/s", repeats / seconds, peer,
                     repeats * link / moved});
}

}  // namespace

std::vector<Measurement> expert_streaming() {
  const ScratchFolder folder;
  converter::convert("synth:wide", folder.path() / "wide", {converter::Recipe::all});
  Config config = open_config("synth:full");
  config.has_nvfp4 = true;
  const Model model(
      "full in NVFP4", config,
      std::make_shared<RepeatedLayers>(open_checkpoint(folder.path() / "wide"), config));

  StepLogits known;
  const auto host = make_host_engine(model, cpu::evaluator());
  for (const Token token : random_tokens(config, default_seed, steps_checked_on_cpu)) {
    known.push_back(host->feed({&token, 1}));
  }

  std::vector<Measurement> results;
  measure_streaming(model, "pinned", {.transfer = cuda::Transfer::pinned}, known, results);
  measure_streaming(model, "pinned, few slots",
                    {.expert_slots = 6 * config.slots, .transfer = cuda::Transfer::pinned}, known,
                    results);
  measure_streaming(model, "staged", {.transfer = cuda::Transfer::staged}, known, results);
  return results;
}

}  // namespace step5::bench
