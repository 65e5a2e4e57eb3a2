// The named values inside the model: what a trace can hold.
#pragma once

#include <compare>
#include <optional>
#include <string>
#include <vector>

#include "ref_cpu/checkpoint/config.hpp"
#include "ref_cpu/checkpoint/safetensors.hpp"

namespace step5 {

/// In the model's order.
// clang-format off
enum class Tap {
  embed,
  attn_norm, q_proj, k_proj, v_proj, g_proj, q_rope, k_rope,
  index_q_proj, index_k_proj, index_z, index_weights, index_q, index_k,
  summaries, region_scores, regions,
  attn_heads, attn_gated, attn_out, attn_residual,
  ffn_norm, mlp_gate, mlp_up, mlp_act, mlp_out,
  router_logits, router_ids, router_weights,
  expert_gate, expert_up, expert_act, expert_out, routed_out,
  shared_gate, shared_up, shared_act, shared_out, ffn_out,
  out,
  final_norm, logits,
};
// clang-format on

std::string_view name_of(Tap tap);

constexpr Index after_any_layer = Index{1} << 32;

/// A tap of one layer. `embed` belongs to layer −1, and `final_norm` and `logits` to the layer
/// after the last, so that ids sort in the model's order.
struct TapId {
  Index layer = -1;
  Tap tap = Tap::embed;

  auto operator<=>(const TapId&) const = default;  // NOLINT(modernize-use-nullptr): a false alarm
  /// Such as "layers.3.q_proj" or "logits".
  std::string name() const;
};

/// The inverse of TapId::name(). Without a config the number of layers is unknown, so `final_norm`
/// and `logits` get the layer `layers`.
std::optional<TapId> parse_tap(std::string_view name, Index layers = after_any_layer);

/// Whether later positions look back on the tap's rows.
bool is_history(Tap tap);

/// Whether the tap has a part for each slot, in the order of `router_ids`.
bool follows_slots(Tap tap);

/// Every tap that the model has, in order.
std::vector<TapId> taps_of(const Config& config);

/// The type in which the reference holds the tap.
DType type_of(Tap tap);

/// One row's shape in a sequence of `tokens`, on which only `region_scores` depends.
Shape row_shape(const Config& config, Tap tap, Index tokens);
Index row_width(const Config& config, Tap tap, Index tokens);

/// One row for each token, except for `summaries`, which has one for each complete region.
Index row_count(const Config& config, Tap tap, Index tokens);

}  // namespace step5
