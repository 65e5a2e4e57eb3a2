// The named values inside the model: what a trace can hold.
#pragma once

#include <compare>
#include <optional>
#include <string>
#include <vector>

#include "ref_cpu/checkpoint/config.hpp"
#include "ref_cpu/checkpoint/safetensors.hpp"
#include "ref_cpu/model/positions.hpp"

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
  X(final_norm) X(logits) \
  X(next_embed) X(embed_norm) X(hidden_norm) X(joined) X(input) \
  X(vision_patches) X(vision_patch_embed) X(vision_positioned) X(vision_pre_norm) \
  X(vision_attn_norm) X(vision_qkv) X(vision_q) X(vision_q_rope) X(vision_k) X(vision_k_rope) \
  X(vision_v) X(vision_attn_heads) X(vision_attn_out) X(vision_attn_scaled) \
  X(vision_attn_residual) X(vision_ffn_norm) X(vision_mlp_up) X(vision_mlp_act) \
  X(vision_mlp_out) X(vision_mlp_scaled) X(vision_out) \
  X(vision_windows1) X(vision_down1) X(vision_windows2) X(vision_down2) X(vision_image_rows)
// clang-format on

#define STEP5_ENUMERATOR(tap) tap,
enum class Tap { STEP5_TAPS(STEP5_ENUMERATOR) };
#undef STEP5_ENUMERATOR

/// The embedding, the layers, the final norm and the head, and then any prediction stages. The
/// tower has the first three, with its blocks for layers.
enum class Stage { input, layers, output, prediction };

/// In the model's order.
const std::vector<Tap>& every_tap();
std::vector<Tap> in_model_order(const std::set<Tap>& taps);
/// A prediction stage's taps count as those of a layer, or of the head.
Stage stage_of(Tap tap);
std::string_view name_of(Tap tap);
/// The last part of a tap's name in a trace: name_of() without "vision_".
std::string_view short_name_of(Tap tap);

bool is_in_tower(Tap tap);
/// Whether the value only looks up, joins or rearranges others. No trace holds it, and it is known
/// wherever its own inputs are.
bool is_move(Tap tap);
/// The text model's tap that does the same job as one of the tower's, or else the tap itself.
Tap role_of(Tap tap);

/// Whether the next layer starts from the tap.
inline bool is_residual(Tap tap) { return tap == Tap::embed || role_of(tap) == Tap::out; }

constexpr Index after_any_layer = Index{1} << 32;

/// A tap of one layer. Ids sort in the model's order: the input stage has the number −1, and the
/// output stage the one after the last layer's. Ask stage_of(), and not that number, which it is.
/// Prediction stages are numbered from `first_stage_layer`.
struct TapId {
  Index layer = -1;
  Tap tap = Tap::embed;

  bool operator==(const TapId&) const = default;
  std::strong_ordering operator<=>(const TapId& other) const;
  /// Such as "layers.3.q_proj", "logits", "mtp.0.input" or "vision.3.qkv".
  std::string name() const;
  /// The number of its prediction stage, if it is in one.
  std::optional<Index> mtp() const {
    return layer >= first_stage_layer ? std::optional(layer - first_stage_layer) : std::nullopt;
  }
};

Stage stage_of(TapId id);

/// A layer's number as the checkpoint and the command line have it: stages follow the last layer.
Index depth_of(const Config& config, Index layer);
Positions depths_of(const Config& config, const Positions& layers);
/// Those of the layers, and then of the stages.
std::vector<Index> layers_of(const Config& config);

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

/// One row for each token or patch, except that `summaries` has one for each complete region, and
/// that each of the tower's convolutions leaves a quarter.
Index row_count(const Config& config, Tap tap, Index tokens);
/// The same, where prediction stage K has K + 1 rows fewer.
Index row_count(const Config& config, TapId id, Index tokens);

}  // namespace step5
