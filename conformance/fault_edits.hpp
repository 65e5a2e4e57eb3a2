// The ways of changing an op that the catalogue's rows are written with. For catalogue.cpp alone.
#pragma once

#include "conformance/catalogue.hpp"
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
    return std::get<Experts>(recipe.op).stack.is_fp8() && edit(recipe, site);
  };
}

/// Rotates `span` dimensions with frequencies theta^(−2j / over). Zero keeps the layer's value.
inline Edit rope_with(Index (*span)(const Norm&), Index (*over)(const Norm&), float theta = 0) {
  return [=](Recipe& recipe, const Site& /*site*/) {
    Norm& op = std::get<Norm>(recipe.op);
    std::vector<float> frequencies =
        RopeTable({over(op), theta > 0 ? theta : op.rope.theta}).frequencies();
    frequencies.resize(span(op) / 2);
    return std::exchange(op.frequencies, frequencies) != frequencies;
  };
}

inline Index rope_span(const Norm& op) { return op.rope.span; }
inline Index head_dim(const Norm& op) { return op.weight.spec.columns(); }

template <class Field, class Value>
Edit scoring_with(Field RouterScoring::*field, Value value) {
  return [=](Recipe& recipe, const Site& /*site*/) {
    auto* routing = std::get_if<Routing>(&recipe.op);
    (routing != nullptr ? routing->scoring : std::get<Shares>(recipe.op).scoring).*field = value;
    return true;
  };
}

inline bool swap_projections(Recipe& recipe, const Site& site) {
  const LayerWeights& w = site.weights();
  const Tap tap = site.id.tap;
  if (auto* experts = std::get_if<Experts>(&recipe.op)) {
    experts->stack = tap == expert_gate ? w.experts.up : w.experts.gate;
  } else {
    const FeedForward<Weight>& weights = site.layer().moe ? w.shared : w.mlp;
    const bool is_gate = tap == mlp_gate || tap == shared_gate;
    std::get<Product>(recipe.op).weight = is_gate ? weights.up : weights.gate;
  }
  return true;
}

inline Edit working_in(Format for_bf16, Format for_e4m3) {
  return [=](Recipe& recipe, const Site& /*site*/) {
    recipe.in_place_of_e4m3 = for_e4m3;
    return std::exchange(recipe.in_place_of_bf16, for_bf16) != for_bf16;
  };
}

inline Edit inputs_in(const Coding& coding) {
  return [=](Recipe& recipe, const Site& /*site*/) {
    auto* experts = std::get_if<Experts>(&recipe.op);
    if (experts == nullptr)
      return std::exchange(std::get<Product>(recipe.op).input, coding) != coding;
    const Coding before = experts->input_coding(recipe);
    experts->input = coding;
    return before != coding;
  };
}

inline Edit misreading_nvfp4(bool Nvfp4Reading::*mistake) {
  return [=](Recipe& recipe, const Site& /*site*/) {
    if (auto* experts = std::get_if<Experts>(&recipe.op)) {
      return experts->reading.*mistake = experts->stack.is_nvfp4();
    }
    auto& product = std::get<Product>(recipe.op);
    return product.reading.*mistake = product.weight.nvfp4;
  };
}

inline Edit cache_in(const Coding& coding) {
  return both(set(&Attention::keys, coding), set(&Attention::values, coding));
}

inline bool keep_stored_weights(Recipe& recipe, const Site& /*site*/) {
  auto* norm = std::get_if<Norm>(&recipe.op);
  Format& format = norm != nullptr ? norm->weights : std::get<Product>(recipe.op).weights;
  return recipe.actual(std::exchange(format, f32)) != f32;
}

inline Taps every_tap() {
  Taps taps;
  for (int i = 1; i <= static_cast<int>(logits); ++i) taps.push_back(static_cast<Tap>(i));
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
        auto& op = std::get<Experts>(recipe.op);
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
