// The named values inside the model: what a trace can hold.
#pragma once

#include <compare>
#include <optional>
#include <string>
#include <vector>

#include "ref_cpu/checkpoint/config.hpp"
#include "ref_cpu/checkpoint/safetensors.hpp"

namespace step5 {

/// The order here means nothing: every_tap() has the model's. New taps go at the end.
// clang-format off
#define STEP5_TAPS(X) \
  X(embed) \
  X(attn_norm) X(q_proj) X(k_proj) X(v_proj) X(g_proj) X(q_rope) X(k_rope) \
  X(index_q_proj) X(index_k_proj) X(index_z) X(index_weights) X(index_q) X(index_k) \
  X(summaries) X(region_scores) X(regions) \
  X(attn_heads) X(attn_gated) X(attn_out) X(attn_residual) \
  X(ffn_norm) X(mlp_gate) X(mlp_up) X(mlp_act) X(mlp_out) \
  X(router_logits) X(router_ids) X(router_weights) \
  X(expert_gate) X(expert_up) X(expert_act) X(expert_out) X(routed_out) \
  X(shared_gate) X(shared_up) X(shared_act) X(shared_out) X(ffn_out) \
  X(out) \
  X(final_norm) X(logits)
// clang-format on

#define STEP5_ENUMERATOR(tap) tap,
enum class Tap { STEP5_TAPS(STEP5_ENUMERATOR) };
#undef STEP5_ENUMERATOR

/// The embedding, the layers, and then the final norm and the head.
enum class Stage { input, layers, output };

/// In the model's order.
const std::vector<Tap>& every_tap();
std::vector<Tap> in_model_order(const std::set<Tap>& taps);
Stage stage_of(Tap tap);
std::string_view name_of(Tap tap);

constexpr Index after_any_layer = Index{1} << 32;

/// A tap of one layer. Ids sort in the model's order: the input stage has the number −1, and the
/// output stage the one after the last layer's. Ask stage_of(), and not that number, which it is.
struct TapId {
  Index layer = -1;
  Tap tap = Tap::embed;

  bool operator==(const TapId&) const = default;
  std::strong_ordering operator<=>(const TapId& other) const;
  /// Such as "layers.3.q_proj" or "logits".
  std::string name() const;
};

/// The inverse of TapId::name(). Without a config the number of layers is unknown, so `final_norm`
/// and `logits` get the layer `layers`.
std::optional<TapId> parse_tap(std::string_view name, Index layers = after_any_layer);

/// The id of a tap of the output stage.
TapId output_tap(const Config& config, Tap tap);

/// Whether the tap is a layer's `out`, or comes after the layers.
bool is_layer_output(Tap tap);

/// Whether only layers with sparse attention have the tap.
bool is_in_indexer(Tap tap);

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
