#include "conformance/certify/bisect/plan.hpp"

namespace step5::certify {
namespace {

constexpr Index most_trace_bytes = Index{1} << 30;

/// The first layer that the fault touches; none if it is outside the layers.
Positions first_layer_with(const Fault& fault, const Graph& graph) {
  for (NodeId node = 0; node < graph.size(); ++node) {
    if (graph[node].stage != Stage::layers && graph[node].stage != Stage::prediction) continue;
    if (fault.variants.front().recipe_for(graph, node)) return {graph[node].id.layer};
  }
  return {};
}

}  // namespace

void want_layers(Sequence& sequence, const Config& config, const Positions& layers) {
  const Index last = std::ssize(config.layers) - 1;
  sequence.last_layer.reset();
  if (!layers.empty() && layers.back() < last) sequence.last_layer = layers.back();
  sequence.taps.clear();
  for (const TapId id : taps_of(config)) {
    if (id.layer > sequence.last_layer.value_or(id.layer)) break;
    if (is_layer_output(id.tap) ||
        std::ranges::binary_search(layers, std::max<Index>(id.layer, 0))) {
      sequence.taps.insert(id);
    }
  }
}

void want_taps(Sequence& sequence, const std::set<TapId>& taps) {
  for (const TapId id : taps) {
    sequence.taps.insert(id);
    if (follows_slots(id.tap)) sequence.taps.insert({id.layer, Tap::router_ids});
  }
}

// Across a gap the class of a finding is uncertain, so the earliest may be the worst in disguise.
Positions suspect_layers(const Observation& seen, Verdict required) {
  if (!seen.finding) return {};
  std::vector<const Finding*> findings{&*seen.finding};
  const auto earliest = std::ranges::find_if(
      seen.report.findings, [&](const Finding& finding) { return finding.verdict > required; });
  if (earliest != seen.report.findings.end()) findings.push_back(&*earliest);

  Positions layers;
  const Graph graph(seen.model, seen.length());
  for (const Finding* finding : findings) {
    for (const TapId id : seen.gap_before(*finding)) layers = united(layers, {id.layer});
    if (finding->causes.empty()) continue;
    layers = united(layers, first_layer_with(*finding->causes.front(), graph));
  }
  return layers;
}

Positions layers_of_each_kind(const Model& model) {
  std::set<std::string_view> seen;
  Positions layers;
  for (Index layer = 0; layer < std::ssize(model.layers); ++layer) {
    const LayerConfig& kind = model.config.layers[layer];
    const ExpertStack& experts = model.layers[layer].experts.gate;
    const std::size_t before = seen.size();
    seen.insert(kind.full_attention ? "full" : "sliding");
    seen.insert(!kind.moe            ? "dense"
                : experts.is_nvfp4() ? "nvfp4"
                : experts.is_fp8()   ? "fp8"
                                     : "bf16");
    if (seen.size() > before) layers.push_back(layer);
  }
  for (Index stage = 0; stage < model.config.stages; ++stage)
    layers.push_back(first_stage_layer + stage);
  return layers;
}

Positions layers_that_fit(const Positions& layers, const Config& config, Index rows, Index tokens) {
  std::map<Index, Index> bytes;
  for (const TapId id : taps_of(config)) {
    bytes[id.layer] += (is_history(id.tap) ? tokens : rows) * row_width(config, id.tap, tokens) *
                       size_of(DType::f32);
  }
  Positions fitting;
  Index total = 0;
  for (const Index layer : layers) {
    total += bytes[layer];
    if (fitting.empty() || total <= most_trace_bytes) fitting.push_back(layer);
  }
  return fitting;
}

}  // namespace step5::certify
