#include "conformance/profile/profile.hpp"

#include "ref_cpu/checkpoint/overlay.hpp"
#include "ref_cpu/checkpoint/parts.hpp"

namespace step5 {
namespace {

/// The sums that tensor parallelism splits over ranks. Null for any other tap.
oracle::AllReduce* reduction_of(oracle::Recipe& recipe, Tap tap) {
  switch (tap) {
    case Tap::attn_out:
    case Tap::mlp_out:
    case Tap::shared_out:
      return &std::get<oracle::ops::Linear>(recipe.op).reduce;
    case Tap::expert_out:
      return &std::get<oracle::ops::ExpertLinear>(recipe.op).reduce;
    case Tap::routed_out:
      return &std::get<oracle::ops::RoutedSum>(recipe.op).reduce;
    case Tap::ffn_out:  // only a port that narrows this sum takes it before the all-reduce
      if (recipe.actual_output() == oracle::f32) return nullptr;
      return &std::get<oracle::ops::Add>(recipe.op).reduce;
    default:
      return nullptr;
  }
}

std::optional<oracle::Coding> inputs_of(const Profile& profile, const Site& site,
                                        const ExpertStack& weight) {
  if (!profile.inputs_by_weights.empty()) {
    const auto found = profile.inputs_by_weights.find(weight_format(site.model, weight));
    if (found != profile.inputs_by_weights.end()) return found->second;
  }
  if (!profile.product_inputs.contains(site.id.tap)) return {};
  return profile.product_inputs.at(site.id.tap);
}

}  // namespace

Model Profile::cut(const Model& model) const {
  if (logits == 0 || model.config.is_tower()) return model;
  if (logits > model.config.vocabulary) {
    throw InputError("the profile has {} logits, expected at most the vocabulary's {}", logits,
                     model.config.vocabulary);
  }
  Config config = model.config;
  config.logits = logits;
  return rebound(model, config);
}

void Profile::adapt(oracle::Recipe& recipe, const Site& site) const {
  const Tap tap = site.id.tap;
  freedoms.apply(recipe, site.id);
  for (const Profile& rule : by_layer) {
    if (stage_of(tap) == Stage::layers && !is_in_tower(tap) &&
        std::ranges::binary_search(rule.layers, depth_of(site.model.config, site.id.layer)))
      return rule.adapt(recipe, site);
  }
  recipe.in_place_of_bf16 = activations;
  if (tap == Tap::summaries || tap == Tap::region_scores) recipe.in_place_of_e4m3 = indexer;

  for (const auto& [fault, form] : accepted) form->apply(recipe, site);
  if (tap_types.contains(tap)) recipe.output = pinned(tap_types.at(tap));
  if (auto* attention = std::get_if<oracle::ops::Attention>(&recipe.op)) {
    attention->weights = attention_weights;
    attention->accumulator = attention_accumulator;
  }
  if (is_in_tower(tap)) return;  // it has no cache, and engines leave it unquantised

  if (auto* experts = std::get_if<oracle::ops::ExpertLinear>(&recipe.op)) {
    if (const auto coding = inputs_of(*this, site, experts->stack)) experts->input = coding;
  }
  if (auto* product = std::get_if<oracle::ops::Linear>(&recipe.op))
    product->input = inputs_of(*this, site, {product->weight}).value_or(product->input);
  if (auto* norm = std::get_if<oracle::ops::Norm>(&recipe.op))
    norm->iterates_angles = iterates_rope;
  if (auto* selection = std::get_if<oracle::ops::SelectRegions>(&recipe.op))
    selection->has_free_ties = has_free_ties;
  if (auto* attention = std::get_if<oracle::ops::Attention>(&recipe.op)) {
    if (!queries.is_none()) attention->queries = queries;
    if (!keys.is_none()) attention->keys = keys;
    if (!values.is_none()) attention->values = values;
  }
  if (tap == Tap::k_rope || tap == Tap::v_proj) {
    recipe.cached = tap == Tap::k_rope ? keys : values;
    recipe.cached_width = site.model.config.heads.dim;
  }

  if (oracle::AllReduce* reduce = reduction_of(recipe, tap)) {
    *reduce = all_reduce;
    const bool narrows = all_reduce.format.digits < recipe.actual_output().digits;
    if (narrows && !tap_types.contains(tap)) recipe.output = pinned(all_reduce.format);
  }
}

Graph Profile::graph(const Model& model, Index tokens) const {
  return {model, tokens, [&](oracle::Recipe& recipe, TapId id) { adapt(recipe, {model, id}); }};
}

const std::vector<ProductGroup>& product_groups() {
  using enum Tap;
  static const std::vector<ProductGroup> groups{
      {"all", product_taps()},
      {"attention", {q_proj, k_proj, v_proj, g_proj, attn_out}},
      {"indexer", {index_q_proj, index_k_proj, index_z, index_weights}},
      {"dense", {mlp_gate, mlp_up, mlp_out}},
      {"router", {router_logits}},
      {"experts", {expert_gate, expert_up, expert_out}},
      {"shared", {shared_gate, shared_up, shared_out}},
  };
  return groups;
}

}  // namespace step5
