#include "conformance/profile/profile.hpp"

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

}  // namespace

void Profile::adapt(oracle::Recipe& recipe, const Site& site) const {
  const Tap tap = site.id.tap;
  recipe.in_place_of_bf16 = activations;
  if (tap == Tap::summaries || tap == Tap::region_scores) recipe.in_place_of_e4m3 = indexer;

  for (const auto& [fault, form] : accepted) form->apply(recipe, site);
  if (tap_types.contains(tap)) recipe.output = pinned(tap_types.at(tap));

  if (product_inputs.contains(tap)) {
    auto* experts = std::get_if<oracle::ops::ExpertLinear>(&recipe.op);
    (experts != nullptr ? experts->input.emplace()
                        : std::get<oracle::ops::Linear>(recipe.op).input) = product_inputs.at(tap);
  }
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
