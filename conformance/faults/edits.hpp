// The edits of the graph that the catalogue's rows are written with: another op or parameter,
// another weight, or a RowEdit of an op's inputs or result.
#pragma once

#include "conformance/faults/catalogue.hpp"
#include "ref_cpu/scalar/rope.hpp"

namespace step5::fault_edits {

using namespace oracle;
using enum Tap;
using Taps = std::vector<Tap>;
using Edit = decltype(Variant::edit);

/// Sets one field of an op.
template <class AnOp, class Field, class Value>
Edit set(Field AnOp::*field, Value value) {
  return [=](Recipe& recipe, const Site& /*site*/) {
    Field& current = std::get<AnOp>(recipe.op).*field;
    return std::exchange(current, value) != Field(value);
  };
}

template <class AnOp>
Edit change(void (*edit)(AnOp&, const Site&)) {
  return [=](Recipe& recipe, const Site& site) {
    edit(std::get<AnOp>(recipe.op), site);
    return true;
  };
}

inline Edit both(const Edit& first, const Edit& second) {
  return
      [=](Recipe& recipe, const Site& site) { return first(recipe, site) && second(recipe, site); };
}

inline Edit output_in(Format format) {
  return [=](Recipe& recipe, const Site& /*site*/) {
    const int before = recipe.actual_output().digits;
    recipe.output = pinned(format);
    return format.digits != before;
  };
}

inline Edit on_layers(bool full_attention, const Edit& edit) {
  return [=](Recipe& recipe, const Site& site) {
    return site.layer().full_attention == full_attention && edit(recipe, site);
  };
}

inline Edit on_fp8_stacks(const Edit& edit) {
  return [=](Recipe& recipe, const Site& site) {
    return std::get<ops::ExpertLinear>(recipe.op).stack.is_fp8() && edit(recipe, site);
  };
}

/// Rotates `span` dimensions with frequencies theta^(−2j / over). Zero keeps the layer's value.
inline Edit rope_with(Index (*span)(const ops::Norm&), Index (*over)(const ops::Norm&),
                      float theta = 0) {
  return [=](Recipe& recipe, const Site& /*site*/) {
    ops::Norm& op = std::get<ops::Norm>(recipe.op);
    std::vector<float> frequencies =
        RopeTable({over(op), theta > 0 ? theta : op.rope.theta}).frequencies();
    frequencies.resize(span(op) / 2);
    op.rope = {span(op), theta > 0 ? theta : op.rope.theta};
    return std::exchange(op.frequencies, frequencies) != frequencies;
  };
}

inline Index rope_span(const ops::Norm& op) { return op.rope.span; }
inline Index head_dim(const ops::Norm& op) { return op.weight.spec.columns(); }
inline Index half_head(const ops::Norm& op) { return head_dim(op) / 4 * 2; }

inline bool scale_by_ssmax(Recipe& recipe, const Site& site) {
  const Weight& ssmax = site.weights().indexer.ssmax;
  if (ssmax) std::get<ops::Attention>(recipe.op).head_scales = ssmax;
  return static_cast<bool>(ssmax);
}

/// Scalable softmax: ssmax_s · log n for a query at position n − 1, with or without head_dim^−½.
inline Edit scaling_by_log_length(bool keeps_usual_scale) {
  return [=](Recipe& recipe, const Site& site) {
    if (!scale_by_ssmax(recipe, site)) return false;
    const auto& op = std::get<ops::Attention>(recipe.op);
    const float usual = keeps_usual_scale ? attention_scale(op.heads.dim) : 1;
    recipe.row_edits.push_back(
        {0, [=](Index position, Index column) {
           return RowEdit::Source{column, usual * std::log1p(static_cast<float>(position))};
         }});
    return true;
  };
}

template <class Field, class Value>
Edit scoring_with(Field RouterScoring::*field, Value value) {
  return [=](Recipe& recipe, const Site& /*site*/) {
    auto* routing = std::get_if<ops::TopExperts>(&recipe.op);
    (routing != nullptr ? routing->scoring : std::get<ops::RouterWeights>(recipe.op).scoring).*
        field = value;
    return true;
  };
}

inline bool break_ties_upward(Recipe& recipe, const Site& /*site*/) {
  auto& op = std::get<ops::SelectRegions>(recipe.op);
  return !op.has_free_ties && !std::exchange(op.ties_to_higher, true);
}

inline bool swap_projections(Recipe& recipe, const Site& site) {
  const LayerWeights& w = site.weights();
  const Tap tap = site.id.tap;
  if (auto* experts = std::get_if<ops::ExpertLinear>(&recipe.op)) {
    experts->stack = tap == expert_gate ? w.experts.up : w.experts.gate;
  } else {
    const FeedForward<Weight>& weights = site.layer().moe ? w.shared : w.mlp;
    const bool is_gate = tap == mlp_gate || tap == shared_gate;
    std::get<ops::Linear>(recipe.op).weight = is_gate ? weights.up : weights.gate;
  }
  return true;
}

inline Edit working_in(Format for_bf16, Format for_e4m3) {
  return [=](Recipe& recipe, const Site& /*site*/) {
    recipe.in_place_of_e4m3 = for_e4m3;
    return std::exchange(recipe.in_place_of_bf16, for_bf16) != for_bf16;
  };
}

inline bool interleave_groups(Recipe& recipe, const Site& /*site*/) {
  const Heads heads = std::get<ops::Attention>(recipe.op).heads;
  // Moves each query among those of the group that it is to read, and its result back.
  const auto transposing = [dim = heads.dim](Index across, Index down) {
    return [=](Index /*position*/, Index column) {
      const Index head = column / dim;
      return RowEdit::Source{(head % across * down + head / across) * dim + column % dim};
    };
  };
  recipe.row_edits.push_back({0, transposing(heads.per_group(), heads.groups)});
  recipe.row_edits.push_back({{}, transposing(heads.groups, heads.per_group())});
  return true;
}

/// A factor on an input, or on the result.
inline Edit scaling(std::optional<Index> input, float factor) {
  return [=](Recipe& recipe, const Site& /*site*/) {
    recipe.row_edits.push_back({input, [=](Index /*position*/, Index column) {
                                  return RowEdit::Source{column, factor};
                                }});
    return true;
  };
}

inline bool scale_shared_expert(Recipe& recipe, const Site& site) {
  return scaling(1, site.model.config.routed_scale)(recipe, site);
}

/// The port's tap of the shared expert may come before the sum over its ranks, or after it.
inline std::vector<Variant> shared_on_each_rank() {
  std::vector<Variant> variants;
  for (const float ranks : {2.0F, 4.0F, 8.0F, 16.0F}) {
    variants.push_back({{ffn_out}, scaling(1, ranks)});
  }
  for (const float ranks : {2.0F, 4.0F, 8.0F, 16.0F}) {
    variants.push_back({{shared_out}, scaling({}, ranks)});
  }
  return variants;
}

inline bool raise_scales_to_powers(Recipe& recipe, const Site& /*site*/) {
  std::get<ops::ExpertLinear>(recipe.op).scale_edit = {
      1, [](float scale, Index /*matrix*/) { return std::exp2(std::ceil(std::log2(scale))); }};
  return true;
}

inline bool take_scale_of_gate(Recipe& recipe, const Site& site) {
  const LayerWeights& w = site.weights();
  auto* experts = std::get_if<ops::ExpertLinear>(&recipe.op);
  const FeedForward<Weight> weights =
      experts != nullptr ? FeedForward<Weight>{w.experts.gate.values, w.experts.up.values}
      : site.layer().moe ? w.shared
                         : w.mlp;
  const auto scales_of = [](const Weight& weight) {
    if (!weight.nvfp4) return std::vector<float>();
    const TensorSpec scales = nvfp4_tensors(weight.spec).global_scales;
    return weight.source->contains(scales.name) ? weight.source->read(scales, 0, 1).floats()
                                                : std::vector<float>();
  };
  const std::vector<float> of_gate = scales_of(weights.gate);
  const std::vector<float> of_up = scales_of(weights.up);
  ScaleEdit& edit =
      experts != nullptr ? experts->scale_edit : std::get<ops::Linear>(recipe.op).scale_edit;
  edit = {2, [=](float /*scale*/, Index matrix) { return of_gate[matrix]; }};
  return of_gate != of_up && of_gate.size() == of_up.size();
}

inline Edit inputs_in(const Coding& coding) {
  return [=](Recipe& recipe, const Site& /*site*/) {
    auto* experts = std::get_if<ops::ExpertLinear>(&recipe.op);
    if (experts == nullptr)
      return std::exchange(std::get<ops::Linear>(recipe.op).input, coding) != coding;
    const Coding before = experts->input_coding(recipe);
    experts->input = coding;
    return before != coding;
  };
}

inline Edit misreading_nvfp4(bool Nvfp4Reading::*mistake) {
  return [=](Recipe& recipe, const Site& /*site*/) {
    if (auto* experts = std::get_if<ops::ExpertLinear>(&recipe.op)) {
      return experts->reading.*mistake = experts->stack.is_nvfp4();
    }
    auto& product = std::get<ops::Linear>(recipe.op);
    return product.reading.*mistake = product.weight.nvfp4;
  };
}

inline Edit cache_in(const Coding& keys, const Coding& values) {
  return [=](Recipe& recipe, const Site& /*site*/) {
    auto& op = std::get<ops::Attention>(recipe.op);
    if (op.heads.dim % std::max({keys.hadamard, values.hadamard, Index{1}}) != 0) return false;
    const bool is_new = op.keys != keys || op.values != values;
    op.keys = keys;
    op.values = values;
    return is_new;
  };
}

inline Edit cache_in(const Coding& coding) { return cache_in(coding, coding); }

inline std::vector<Variant> four_bit_caches() {
  std::vector<Variant> variants;
  for (const Coding& coding : four_bit_codings())
    variants.push_back({{attn_heads}, cache_in(coding)});
  const Coding q4 = q4_0_blocks.rotated(ggml_hadamard);
  for (const auto& [keys, values] :
       {std::pair(q4, q4),
        {q4_1_blocks.rotated(ggml_hadamard), q4_1_blocks.rotated(ggml_hadamard)},
        {q8_0_blocks.rotated(ggml_hadamard), q4},
        {q4, {}},
        {q8_0_blocks, q4_0_blocks},
        {q4_0_blocks, {}}}) {
    variants.push_back({{attn_heads}, cache_in(keys, values)});
  }
  return variants;
}

inline bool keep_stored_weights(Recipe& recipe, const Site& /*site*/) {
  auto* norm = std::get_if<ops::Norm>(&recipe.op);
  Format& format = norm != nullptr ? norm->weights : std::get<ops::Linear>(recipe.op).weights;
  return recipe.actual(std::exchange(format, f32)) != f32;
}

inline Taps computed_taps() {
  Taps taps = step5::every_tap();
  std::erase(taps, embed);
  return taps;
}

/// The same edit over several scopes.
inline std::vector<Variant> over(std::initializer_list<Taps> scopes, const Edit& edit) {
  std::vector<Variant> variants;
  for (const Taps& taps : scopes) variants.push_back({taps, edit});
  return variants;
}

/// A loader may treat the fused gate and up apart from down, and may not quantise activations.
inline std::vector<Variant> with_scale_power(int power) {
  const Taps all{expert_gate, expert_up, expert_out};
  std::vector<Variant> variants;
  for (const bool quantizes : {true, false}) {
    for (const Taps& scope : {all, Taps{expert_out}, Taps{expert_gate, expert_up}}) {
      const Edit edit = [=](Recipe& recipe, const Site& site) {
        auto& op = std::get<ops::ExpertLinear>(recipe.op);
        op.quantizes_input &= quantizes;
        if (std::ranges::count(scope, site.id.tap) > 0) op.scale_power = power;
        return true;
      };
      variants.push_back({quantizes ? scope : all, on_fp8_stacks(edit)});
    }
  }
  return variants;
}

}  // namespace step5::fault_edits
