// Step-5-Preview, written once. Every back end and the checker run this code through an executor:
//
//   run(tap, op, inputs...)         applies the op and names its result
//   run.history(tap, value, reach)  gives the value's rows so far, earlier passes included
//
// The executor chooses what a value is: rows in memory, rows on a device, or a node of a graph.
#pragma once

#include <cmath>

#include "ref_cpu/checkpoint/model.hpp"
#include "ref_cpu/model/ops.hpp"
#include "ref_cpu/model/taps.hpp"

namespace step5 {

/// The DSA indexer: which regions of the past each KV group attends to.
template <class Executor, class Value>
Value choose_regions(Executor& run, const Config& c, const LayerConfig& layer,
                     const IndexerWeights& w, const Value& x) {
  const IndexerConfig& indexer = c.indexer;
  const Rope rope{indexer.rope_span, layer.rope.theta};
  const auto head_scale = static_cast<float>(1 / std::sqrt(indexer.heads.per_group()));

  Value q = run(Tap::index_q_proj, Linear{w.q}, x);
  Value k = run(Tap::index_k_proj, Linear{w.k}, x);
  Value z = run(Tap::index_z, Linear{w.z}, x);
  Value weights = run(Tap::index_weights, ScaledLinear{{bf(w.w)}, head_scale}, x);
  q = run(Tap::index_q, NormRope{{bf(w.q_norm), c.eps}, rope}, q);
  k = run(Tap::index_k, LayerNormRope{bf(w.k_norm), bf(w.k_bias), c.eps, rope}, k);

  const auto& open_k = run.history(Tap::index_k, k, Reach::region(indexer.region));
  const auto& open_z = run.history(Tap::index_z, z, Reach::region(indexer.region));
  Value completed = run(Tap::summaries, Summarize{indexer.region}, open_k, open_z);
  const auto& summaries = run.history(Tap::summaries, completed, Reach::everything());
  Value scores = run(Tap::region_scores, RegionScores{indexer}, q, weights, summaries);
  return run(Tap::regions, SelectRegions{indexer}, scores);
}

template <class Executor, class Value>
Value attention(Executor& run, const Config& c, const LayerConfig& layer, const LayerWeights& w,
                const Value& x) {
  Value q = run(Tap::q_proj, Linear{w.q}, x);
  Value k = run(Tap::k_proj, Linear{w.k}, x);
  Value v = run(Tap::v_proj, Linear{w.v}, x);
  Value gates = run(Tap::g_proj, Linear{w.g}, x);
  q = run(Tap::q_rope, NormRope{{w.q_norm, c.eps}, layer.rope}, q);
  k = run(Tap::k_rope, NormRope{{w.k_norm, c.eps}, layer.rope}, k);

  const Reach reach = layer.full_attention ? Reach::everything() : Reach::window(c.window);
  const auto& keys = run.history(Tap::k_rope, k, reach);
  const auto& values = run.history(Tap::v_proj, v, reach);
  Value heads;
  if (c.is_sparse(layer)) {
    Value regions = choose_regions(run, c, layer, w.indexer, x);
    heads =
        run(Tap::attn_heads, SparseAttention{c.heads, c.indexer.region}, q, keys, values, regions);
  } else {
    heads = run(Tap::attn_heads, SlidingAttention{c.heads, c.window_of(layer)}, q, keys, values);
  }
  heads = run(Tap::attn_gated, HeadGate{}, heads, gates);
  return run(Tap::attn_out, Linear{w.o}, heads);
}

template <class Executor, class Value>
Value dense_mlp(Executor& run, const LayerConfig& layer, const LayerWeights& w, const Value& x) {
  Value gate = run(Tap::mlp_gate, Linear{w.mlp.gate}, x);
  Value up = run(Tap::mlp_up, Linear{w.mlp.up}, x);
  Value act = run(Tap::mlp_act, SwiGlu{layer.swiglu_limit}, gate, up);
  return run(Tap::mlp_out, Linear{w.mlp.down}, act);
}

template <class Executor, class Value>
Value mixture_of_experts(Executor& run, const Config& c, const LayerConfig& layer,
                         const LayerWeights& w, const Value& x) {
  Value logits = run(Tap::router_logits, RouterLogits{w.router}, x);
  Value ids = run(Tap::router_ids, TopExperts{w.router_bias, c.slots}, logits);
  Value shares =
      run(Tap::router_weights, RouterWeights{w.router_bias, c.routed_scale}, logits, ids);

  Value gate = run(Tap::expert_gate, ExpertLinear{w.experts.gate}, x, ids);
  Value up = run(Tap::expert_up, ExpertLinear{w.experts.up}, x, ids);
  Value act = run(Tap::expert_act, SwiGlu{layer.swiglu_limit}, gate, up);
  Value outputs = run(Tap::expert_out, ExpertLinear{w.experts.down}, act, ids);
  Value routed = run(Tap::routed_out, RoutedSum{}, outputs, shares);

  gate = run(Tap::shared_gate, Linear{w.shared.gate}, x);
  up = run(Tap::shared_up, Linear{w.shared.up}, x);
  act = run(Tap::shared_act, SwiGlu{layer.shared_limit}, gate, up);
  Value shared = run(Tap::shared_out, Linear{w.shared.down}, act);
  return run(Tap::ffn_out, Add{}, routed, shared);
}

/// One layer. The residual `r` is FP32.
template <class Executor, class Value>
Value run_layer(Executor& run, const Model& model, Index index, const Value& r) {
  const Config& c = model.config;
  const LayerConfig& layer = c.layer(index);
  const LayerWeights& w = model.layer(index);

  Value x = run(Tap::attn_norm, RmsNorm{w.attn_norm, c.eps}, r);
  Value attended = run(Tap::attn_residual, Add{}, r, attention(run, c, layer, w, x));
  x = run(Tap::ffn_norm, RmsNorm{w.ffn_norm, c.eps}, attended);
  Value update = layer.moe ? mixture_of_experts(run, c, layer, w, x) : dense_mlp(run, layer, w, x);
  return run(Tap::out, Add{}, attended, update);
}

// Before the first layer and after the last.

template <class Executor, class Value>
Value run_embed(Executor& run, const Model& model, const Value& tokens) {
  return run(Tap::embed, Embed{model.embedding}, tokens);
}

template <class Executor, class Value>
Value run_final_norm(Executor& run, const Model& model, const Value& r) {
  return run(Tap::final_norm, FinalNorm{{model.final_norm, model.config.eps}}, r);
}

template <class Executor, class Value>
Value run_logits(Executor& run, const Model& model, const Value& x) {
  return run(Tap::logits, Linear{model.lm_head}, x);
}

}  // namespace step5
