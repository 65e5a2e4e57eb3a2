#include "ref_cpu/model/taps.hpp"

#include <algorithm>
#include <array>
#include <charconv>

namespace step5 {
namespace {

// clang-format off
constexpr std::array<std::string_view, static_cast<int>(Tap::logits) + 1> names{
    "embed",
    "attn_norm", "q_proj", "k_proj", "v_proj", "g_proj", "q_rope", "k_rope",
    "index_q_proj", "index_k_proj", "index_z", "index_weights", "index_q", "index_k",
    "summaries", "region_scores", "regions",
    "attn_heads", "attn_gated", "attn_out", "attn_residual",
    "ffn_norm", "mlp_gate", "mlp_up", "mlp_act", "mlp_out",
    "router_logits", "router_ids", "router_weights",
    "expert_gate", "expert_up", "expert_act", "expert_out", "routed_out",
    "shared_gate", "shared_up", "shared_act", "shared_out", "ffn_out",
    "out",
    "final_norm", "logits"};
// clang-format on

bool layer_has(const LayerConfig& layer, Tap tap) {
  if (tap >= Tap::index_q_proj && tap <= Tap::regions) return layer.full_attention;
  if (tap >= Tap::mlp_gate && tap <= Tap::mlp_out) return !layer.moe;
  if (tap >= Tap::router_logits && tap <= Tap::ffn_out) return layer.moe;
  return true;
}

}  // namespace

std::string_view name_of(Tap tap) { return names.at(static_cast<int>(tap)); }

std::string TapId::name() const {
  const bool in_layer = tap >= Tap::attn_norm && tap <= Tap::out;
  return (in_layer ? "layers." + std::to_string(layer) + "." : "") + std::string(name_of(tap));
}

std::optional<TapId> parse_tap(std::string_view name, Index layers) {
  const auto found = std::ranges::find(names, name.substr(name.rfind('.') + 1));
  if (found == names.end()) return std::nullopt;
  TapId id{layers, static_cast<Tap>(found - names.begin())};
  if (id.tap == Tap::embed) id.layer = -1;
  if (name.starts_with("layers.")) std::from_chars(name.begin() + 7, name.end(), id.layer);
  return id.name() == name ? std::optional(id) : std::nullopt;
}

bool is_history(Tap tap) {
  return tap == Tap::k_rope || tap == Tap::v_proj || tap == Tap::index_k || tap == Tap::index_z ||
         tap == Tap::summaries;
}

bool follows_slots(Tap tap) { return tap >= Tap::router_weights && tap <= Tap::expert_out; }

std::vector<TapId> taps_of(const Config& config) {
  std::vector<TapId> taps{{-1, Tap::embed}};
  const Index layers = std::ssize(config.layers);
  for (Index layer = 0; layer < layers; ++layer) {
    for (int i = static_cast<int>(Tap::attn_norm); i <= static_cast<int>(Tap::out); ++i) {
      const auto tap = static_cast<Tap>(i);
      if (layer_has(config.layers[layer], tap)) taps.push_back({layer, tap});
    }
  }
  taps.push_back({layers, Tap::final_norm});
  taps.push_back({layers, Tap::logits});
  return taps;
}

DType type_of(Tap tap) {
  using enum Tap;
  // clang-format off
  switch (tap) {
    case index_weights: case region_scores: case attn_residual: case router_logits:
    case router_weights: case ffn_out: case out:
      return DType::f32;
    case regions: case router_ids:
      return DType::i32;
    case summaries:
      return DType::e4m3;
    default:
      return DType::bf16;
  }
  // clang-format on
}

Shape row_shape(const Config& config, Tap tap, Index tokens) {
  using enum Tap;
  const Heads& heads = config.heads;
  const IndexerConfig& indexer = config.indexer;
  // clang-format off
  switch (tap) {
    case q_proj: case q_rope: case attn_heads: case attn_gated:
      return {heads.count, heads.dim};
    case k_proj: case v_proj: case k_rope:
      return {heads.groups, heads.dim};
    case g_proj:
      return {heads.count};
    case index_q_proj: case index_q:
      return {indexer.heads.count, indexer.heads.dim};
    case index_k_proj: case index_z: case index_k: case summaries:
      return {indexer.heads.dim};
    case index_weights:
      return {indexer.heads.count};
    case region_scores:
      return {heads.groups, tokens / indexer.region};
    case regions:
      return {heads.groups, indexer.topk + 1};
    case mlp_gate: case mlp_up: case mlp_act:
      return {config.dense_width};
    case router_logits:
      return {config.experts};
    case router_ids: case router_weights:
      return {config.slots};
    case expert_gate: case expert_up: case expert_act:
      return {config.slots, config.expert_width};
    case expert_out:
      return {config.slots, config.hidden};
    case shared_gate: case shared_up: case shared_act:
      return {config.shared_width};
    case logits:
      return {config.vocabulary};
    default:
      return {config.hidden};
  }
  // clang-format on
}

Index row_width(const Config& config, Tap tap, Index tokens) {
  return TensorSpec{"", type_of(tap), row_shape(config, tap, tokens)}.elements();
}

Index row_count(const Config& config, Tap tap, Index tokens) {
  return tap == Tap::summaries ? tokens / config.indexer.region : tokens;
}

}  // namespace step5
