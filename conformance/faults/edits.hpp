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
    return std::exchange(op.frequencies, frequencies) != frequencies;
  };
}

inline Index rope_span(const ops::Norm& op) { return op.rope.span; }
inline Index head_dim(const ops::Norm& op) { return op.weight.spec.columns(); }

template <class Field, class Value>
Edit scoring_with(Field RouterScoring::*field, Value value) {
  return [=](Recipe& recipe, const Site& /*site*/) {
    auto* routing = std::get_if<ops::TopExperts>(&recipe.op);
    (routing != nullptr ? routing->scoring : std::get<ops::RouterWeights>(recipe.op).scoring).*
        field = value;
    return true;
  };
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

inline bool scale_shared_expert(Recipe& recipe, const Site& site) {
  recipe.row_edits.push_back(
      {1, [scale = site.model.config.routed_scale](Index /*position*/, Index column) {
         return RowEdit::Source{column, scale};
       }});
  return true;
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

inline Edit cache_in(const Coding& coding) {
  return both(set(&ops::Attention::keys, coding), set(&ops::Attention::values, coding));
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
