#include "conformance/suites/matrix.hpp"

#include <fmt/core.h>

#include "conformance/check.hpp"
#include "ref_cpu/base/scratch.hpp"

namespace step5 {
namespace {

Sighting sighting_of(const Report& report) {
  return {report.verdict,
          report.first() != nullptr ? std::optional(*report.first()) : std::nullopt};
}

/// About a third of the taps. Those with slots stay only beside `router_ids`.
port::TapFilter random_subset(Seed seed) {
  const auto drawn = [seed](TapId id) {
    return random_bits(seed, id.layer * 64 + static_cast<Index>(id.tap)) % 3 == 0;
  };
  return [drawn](TapId id) {
    return role_of(id.tap) == Tap::logits ||
           (drawn(id) && (!follows_slots(id.tap) || drawn({id.layer, Tap::router_ids})));
  };
}

}  // namespace

Trial::Trial(const Model& model, Index tokens, const port::Style& style, Seed token_seed)
    : graph_(model, model.config.is_tower() ? model.config.max_positions : tokens),
      tokens_(model.config.is_tower() ? patch_numbers(model.config)
                                      : random_tokens(model.config, token_seed, tokens)),
      style_(style) {
  const Config& config = model.config;
  if (config.is_tower()) tile_ = random_tile(token_seed, config.grid * config.parts.tower.patch);
}

port::Run Trial::run(const port::Defects& defects) const {
  return port::run(graph_, tokens_, style_, defects, tile_);
}

Report Trial::check(const port::Run& values, const port::TapFilter& keeps) const {
  const ScratchFolder folder;
  const Path path = folder.path() / "port.safetensors";
  port::write_trace(graph_, tokens_, values, keeps, path, tile_);
  return step5::check(graph_.model(), Trace(path, graph_.model().config),
                      {.fail_fast = true, .coverage = false});
}

bool Detection::is_pinpointed() const {
  const std::optional<Finding>& first = with_all_taps.first;
  if (!tap || !first || first->id != *tap) return false;
  if (fault == nullptr) return first->positions.front() == position && first->causes.empty();
  return first->verdict == fault->verdict && !first->causes.empty() &&
         first->causes.front() == fault;
}

bool Detection::is_in_right_layer() const {
  return tap && with_layer_outputs.first && with_layer_outputs.first->id.layer == tap->layer;
}

Detection DetectionMatrix::detect(const port::Defects& defects, bool with_layer_outputs) const {
  const port::Run values = trial_.run(defects);
  Detection detection;
  for (NodeId node = 0; node < trial_.graph().size() && !detection.tap; ++node) {
    const auto ours = values[node].values();
    const auto differs = std::ranges::mismatch(ours, correct_[node].values()).in1;
    if (differs == ours.end() || is_move(trial_.graph()[node].id.tap)) continue;
    detection.tap = trial_.graph()[node].id;
    detection.position = values[node].position((differs - ours.begin()) / values[node].width());
  }
  detection.with_all_taps = sighting_of(trial_.check(values, port::any_tap));
  if (with_layer_outputs) {
    detection.with_layer_outputs = sighting_of(trial_.check(values, port::layer_output));
  }
  return detection;
}

Detection DetectionMatrix::seed(const Fault& fault, bool with_layer_outputs) const {
  Detection detection = detect({&fault.variants.front()}, with_layer_outputs);
  detection.name = fault.id;
  detection.fault = &fault;
  return detection;
}

Detection DetectionMatrix::seed(const port::LocalFault& fault, bool with_layer_outputs) const {
  Detection detection = detect({.local = {{fault.where, fault.meddler}}}, with_layer_outputs);
  detection.name = fault.name;
  return detection;
}

CorrectRun try_correct_port(const Model& model, Index longest, Seed seed) {
  const port::Style style = port::random_style(seed);
  const Index tokens = longest - static_cast<Index>(random_bits(seed, 0) % (longest / 2 + 1));
  const Trial trial(model, tokens, style, seed);
  const port::Run values = trial.run();

  CorrectRun run{
      fmt::format("{}, {} tokens, {}", model.name, trial.graph().tokens(), style.describe())};
  const auto try_with = [&](std::string_view taps, const port::TapFilter& keeps) {
    Report report = trial.check(values, keeps);
    run.worst = std::max(run.worst, report.verdict);
    if (report.first() != nullptr && run.alarm.empty()) {
      run.alarm = fmt::format("with {}: {}", taps, finding_text(*report.first()));
    }
    return report;
  };
  try_with("all taps", port::any_tap);
  try_with("a random subset of taps", random_subset(seed));
  for (const TapResult& tap : try_with("layer outputs", port::layer_output).taps) {
    run.region_flips += tap.region_flips;
    run.expert_flips += tap.flips - tap.region_flips;
  }
  return run;
}

}  // namespace step5
