#include "conformance/faults/catalogue.hpp"

#include "conformance/faults/edits.hpp"
#include "conformance/faults/parts.hpp"
#include "ref_cpu/base/error.hpp"

namespace step5 {
namespace {

std::vector<Fault> text_faults() {
  using namespace fault_edits;
  constexpr Verdict wrong = Verdict::wrong;
  constexpr Verdict approximate = Verdict::approximate;

  const Taps row_norms{attn_norm, ffn_norm, final_norm, embed_norm, hidden_norm};
  const Taps rms_norms{attn_norm, q_rope,     k_rope,     index_q,
                       ffn_norm,  final_norm, embed_norm, hidden_norm};
  const Taps all_norms{attn_norm,   q_rope,          k_rope,           index_q,
                       index_k,     ffn_norm,        final_norm,       embed_norm,
                       hidden_norm, vision_pre_norm, vision_attn_norm, vision_ffn_norm};
  const Taps qk{q_rope, k_rope};
  const Taps ropes{q_rope, k_rope, index_q, index_k};
  const Taps acts{mlp_act, expert_act, shared_act};
  const Taps experts{expert_gate, expert_up, expert_out};
  const Taps router{router_ids, router_weights};

  const Taps products = product_taps();
  const Coding raised_after_coding{.codes = e4m3, .block = fp8_block, .fit = ScaleFit::power_above};

  std::vector<Variant> other_eps;
  for (const double eps : {1e-6, 1e-8, 1e-7, 1e-12, 1e-4, 1e-3, 1e-2}) {
    other_eps.push_back({all_norms, set(&ops::Norm::eps, eps)});
  }

  // clang-format off
  return {
    {"norm-plain-scale", wrong, "scaled by w, not by w + 1",
     "The stored norm weights are centred on zero: multiply by w + 1.",
     over({rms_norms, row_norms, {q_rope, k_rope, index_q}, {index_q}, {attn_norm}, {ffn_norm}, {final_norm},
           {embed_norm, hidden_norm}},
          set(&ops::Norm::weight_offset, 0))},
    {"norm-eps", wrong, "used another eps in a norm",
     "Take eps from rms_norm_eps, for every norm.", other_eps},
    {"norm-weight-bf16", approximate, "rounded w + 1, or w, to BF16",
     "Keep the norm weights, and w + 1, in FP32.", {{rms_norms, set(&ops::Norm::scale, bf16)}, {rms_norms, set(&ops::Norm::weights, pinned(bf16))},
      {rms_norms, both(set(&ops::Norm::scale, bf16), set(&ops::Norm::weights, pinned(bf16)))}}},
    {"qk-norm-missing", wrong, "did not normalise the query and key heads",
     "Apply q_norm and k_norm to each head before RoPE.", over({qk}, set(&ops::Norm::enabled, false))},
    {"qk-norm-unrounded", approximate, "did not round between the head norm and RoPE",
     "Round the normalised head to BF16, then rotate.", over({ropes}, set(&ops::Norm::before_rope, f32))},
    {"rope-interleaved", wrong, "rotated the pairs (2j, 2j + 1)",
     "Rotate dimension j with j + span/2.", over({qk, ropes}, set(&ops::Norm::adjacent_pairs, true))},
    {"rope-table-fp32", approximate, "kept RoPE's cosines and sines in FP32",
     "Round the cosine and the sine to BF16.", over({ropes}, set(&ops::Norm::table, f32))},
    {"rope-bf16", approximate, "rounded each of RoPE's products to BF16",
     "Rotate in FP32 and round once, at the end.", over({ropes, qk}, set(&ops::Norm::rope_products, bf16))},
    {"rope-full-span", wrong, "rotated the whole head on a full-attention layer",
     "Rotate only head_dim × partial_rotary_factors[layer] dimensions.",
     over({qk}, rope_with(head_dim, head_dim))},
    {"rope-half-span", wrong, "rotated half the head on a full-attention layer",
     "Rotate head_dim × partial_rotary_factors[layer] dimensions, which is a third of them.",
     over({qk}, on_layers(true, rope_with(half_head, half_head)))},
    {"rope-one-theta", wrong, "used theta 1e4 on a full-attention layer",
     "rope_theta is a list with an entry for each layer.",
     over({qk, ropes}, rope_with(rope_span, rope_span, 1e4F))},
    {"rope-head-frequencies", wrong, "took the frequencies' exponent over head_dim",
     "The exponent is 2j / span, where span is the rotated width.",
     over({qk, ropes}, rope_with(rope_span, head_dim))},
    {"index-rope-interleaved", wrong, "rotated the pairs (2j, 2j + 1) in the indexer",
     "The indexer also rotates dimension j with j + span/2.",
     over({{index_q, index_k}}, set(&ops::Norm::adjacent_pairs, true))},
    {"index-k-rmsnorm", wrong, "did not subtract the mean in the indexer's key norm",
     "The indexer's key norm is a LayerNorm, with a plain weight and a bias.",
     {{{index_k}, both(set(&ops::Norm::subtracts_mean, false), set(&ops::Norm::divides_by_deviation, false))},
      {{index_k}, set(&ops::Norm::subtracts_mean, false)},
      {{index_k}, change<ops::Norm>([](ops::Norm& op, const Site&) {
         op.subtracts_mean = op.divides_by_deviation = false; op.bias = {}; })}}},
    {"index-weights-fp32", approximate, "did not round the indexer's FP32 weights to BF16",
     "Round sparse_indexer_w and the indexer's norm weights and bias to BF16 as they are loaded.",
     over({{index_weights, index_q, index_k}}, keep_stored_weights)},
    {"summary-plain-mean", wrong, "averaged a region's keys evenly",
     "Weight each key by exp(z), dimension by dimension.",
     over({{summaries}}, set(&ops::Summarize::plain_mean, true))},
    {"summary-single-rounding", approximate, "rounded summaries from FP32 straight to E4M3",
     "Round to BF16 first, then to E4M3.", over({{summaries}}, set(&ops::Summarize::before_e4m3, f32))},
    {"index-q-no-fp8", approximate, "scored with a BF16 query",
     "Round the indexer's query to E4M3, with no scale.",
     over({{region_scores}}, set(&ops::RegionScores::query, f32))},
    {"score-no-relu", wrong, "left out the ReLU in the region scores",
     "Take max(query · summary, 0) for each head, before its weight.",
     over({{region_scores}}, set(&ops::RegionScores::relu, false))},
    {"score-all-heads", wrong, "summed all indexer heads into one score",
     "Each KV group sums only its own consecutive heads.",
     over({{region_scores}}, set(&ops::RegionScores::sums_all_heads, true))},
    {"regions-tie-high", wrong, "broke ties toward the higher region",
     "Of equal scores keep the lower ids; many scores are exactly zero.",
     over({{regions}}, break_ties_upward)},
    {"regions-by-magnitude", wrong, "ranked regions without the score's sign",
     "Scores are signed: invert all bits of a negative score's radix key.",
     over({{regions}}, set(&ops::SelectRegions::by_magnitude, true))},
    {"regions-current-in-budget", wrong, "kept topk − 1 past regions",
     "Keep topk past regions, and add the query's own on top.",
     over({{regions}}, change<ops::SelectRegions>([](ops::SelectRegions& op, const Site&) { --op.indexer.topk; }))},
    {"window-off-by-one", wrong, "attended to window + 1 keys",
     "A query sees the keys with 0 ≤ p − k < window.",
     over({{attn_heads}}, on_layers(false, change<ops::Attention>([](ops::Attention& op, const Site&) { ++*op.window; })))},
    {"window-on-full-layers", wrong, "applied the sliding window on a full-attention layer",
     "Follow layer_types: a full layer sees its selected regions, however far back.",
     {{{attn_heads}, on_layers(true, change<ops::Attention>([](ops::Attention& op, const Site& site) {
         op.window = site.model.config.window; op.region = {}; }))},
      {{attn_heads}, on_layers(true, change<ops::Attention>([](ops::Attention& op, const Site& site) {
         op.window = site.model.config.window; }))}}},
    {"dense-past-topk", wrong, "attended to every key, ignoring the selection",
     "Dense attention is right only up to (topk + 1) × 8 tokens; gather the selected regions.",
     over({{attn_heads}}, set(&ops::Attention::region, std::optional<Index>()))},
    {"gqa-interleaved", wrong, "gave head h the KV group h mod G",
     "Head h reads group h / (heads / groups).",
     over({{attn_heads}}, interleave_groups)},
    {"attn-scale-ssmax", wrong, "scaled attention by ssmax_s",
     "ssmax_s is stored and never used: the scale is head_dim^−½.",
     over({{attn_heads}}, scale_by_ssmax)},
    {"attn-scale-ssmax-log", wrong, "scaled attention by ssmax_s · log n",
     "ssmax_s is stored and never used: the scale is head_dim^−½ at every length.",
     {{{attn_heads}, scaling_by_log_length(false)},
      {{attn_heads}, scaling_by_log_length(true)}}},
    {"attn-scores-bf16", approximate, "rounded attention's scores to BF16",
     "Keep query · key, and its scaling, in FP32.", over({{attn_heads, vision_attn_heads}}, set(&ops::Attention::scores, bf16))},
    {"gate-missing", wrong, "left out the attention gate",
     "Multiply each head by bf(sigmoid(g_proj)).", over({{attn_gated}}, set(&ops::HeadGate::enabled, false))},
    {"residual-bf16", approximate, "kept the residual in BF16",
     "Keep the residual stream in FP32.", over({{attn_residual, out}}, output_in(bf16))},
    {"swiglu-swapped", wrong, "exchanged gate and up",
     "SiLU goes on gate_proj; check the order of a fused gate/up matrix.",
     {{{mlp_gate, mlp_up, expert_gate, expert_up, shared_gate, shared_up}, swap_projections},
      {{expert_gate, expert_up}, swap_projections},
      {acts, set(&ops::SwiGlu::swapped, true)}}},
    {"swiglu-no-clamp", wrong, "did not clamp SwiGLU, or only above the largest value in these rows",
     "Use min(silu(gate), limit) · clamp(up, −limit, limit).",
     over({acts, {expert_act}, {shared_act}}, set(&ops::SwiGlu::limit, HUGE_VAL))},
    {"swiglu-clamp-before-silu", approximate, "clamped the gate before SiLU",
     "Apply SiLU first, then the limit.", over({acts}, set(&ops::SwiGlu::clamps_before_silu, true))},
    {"swiglu-bf16", approximate, "rounded SiLU before the product",
     "Keep SwiGLU in FP32 and round once, at the end.", over({acts}, set(&ops::SwiGlu::silu, pinned(bf16)))},
    {"router-bf16", approximate, "rounded the router's logits to BF16",
     "Keep the router's logits in FP32.", over({{router_logits}}, output_in(bf16))},
    {"router-softmax", wrong, "scored experts by softmax",
     "An expert's score is sigmoid(logit) + router_bias.",
     over({router, {router_ids}}, scoring_with(&RouterScoring::softmax, true))},
    {"router-bias-ignored", wrong, "chose experts without router_bias",
     "Add router_bias before taking the top experts.",
     over({{router_ids}}, set(&ops::TopExperts::uses_bias, false))},
    {"router-bias-bf16", approximate, "rounded router_bias to BF16",
     "Keep router_bias in FP32.", over({{router_ids}}, scoring_with(&RouterScoring::bias_format, bf16))},
    {"router-bias-in-weights", wrong, "left router_bias in the experts' weights",
     "The bias only chooses: weight the experts by sigmoid(logit).",
     over({{router_weights}}, set(&ops::RouterWeights::keeps_bias, true))},
    {"router-no-renorm", wrong, "did not normalise the experts' weights",
     "Divide the chosen weights by their sum, then scale.",
     over({{router_weights}}, set(&ops::RouterWeights::normalizes, false))},
    {"router-scale-missing", wrong, "left out the routed scaling factor",
     "Multiply the weights by moe_router_scaling_factor.",
     over({{router_weights}}, set(&ops::RouterWeights::scale, 1))},
    {"router-scale-twice", wrong, "applied the routed scaling factor twice",
     "Apply moe_router_scaling_factor once: in the weights or on the sum.",
     over({{router_weights}}, change<ops::RouterWeights>([](ops::RouterWeights& op, const Site&) { op.scale *= op.scale; }))},
    {"fp8-scale-transposed", wrong, "read the FP8 scale grid column by column",
     "weight_scale_inv is row-major: [output / 128, input / 128].",
     {{experts, on_fp8_stacks(set(&ops::ExpertLinear::scale_order, ScaleOrder::indexed_by_column))},
      {experts, on_fp8_stacks(set(&ops::ExpertLinear::scale_order, ScaleOrder::listed_by_column))}}},
    {"fp8-scale-missing", wrong, "left out the FP8 experts' scales",
     "Load weight_scale_inv for all three projections, and multiply it in.", with_scale_power(0)},
    {"fp8-scale-inverted", wrong, "divided by the FP8 experts' scales",
     "Despite its name, weight_scale_inv is multiplied in.", with_scale_power(-1)},
    {"fp8-scale-rounded-up", wrong, "raised the FP8 experts' scales to powers of two, and kept the codes",
     "Make the codes of weights and inputs under the raised scales, or leave the scales as they are.",
     {{experts, on_fp8_stacks(raise_scales_to_powers)},
      {experts, on_fp8_stacks(both(raise_scales_to_powers, inputs_in(raised_after_coding)))},
      {experts, on_fp8_stacks(both(raise_scales_to_powers, inputs_in(fp8_e8m0_blocks)))},
      {experts, on_fp8_stacks(inputs_in(raised_after_coding))}}},
    {"experts-no-activation-fp8", approximate, "did not quantise the FP8 experts' inputs",
     "Quantise each block of 128 inputs to E4M3 with its own scale.",
     {{experts, on_fp8_stacks(set(&ops::ExpertLinear::quantizes_input, false))},
      {experts, on_fp8_stacks(both(set(&ops::ExpertLinear::quantizes_input, false), set(&ops::ExpertLinear::dequantized, bf16)))}}},
    {"nvfp4-nibbles-swapped", wrong, "took the even NVFP4 element from the high nibble",
     "The even element is the low nibble.",
     over({products, experts}, misreading_nvfp4(&Nvfp4Reading::swaps_nibbles))},
    {"nvfp4-scale-inverted", wrong, "divided by NVFP4's global scale",
     "Multiply by weight_scale_2: a weight is code · block scale · global scale.",
     over({products, experts}, misreading_nvfp4(&Nvfp4Reading::inverts_global_scale))},
    {"nvfp4-gate-scale-for-up", wrong, "used gate's NVFP4 global scale for up too",
     "A fused gate/up matrix needs both of its weight_scale_2, or codes made again under one.",
     over({{expert_up, mlp_up, shared_up}, {expert_up}}, take_scale_of_gate)},
    {"routed-sum-unrounded", approximate, "did not round the routed sum",
     "Round the routed sum to BF16 before adding the shared expert.",
     over({{routed_out}}, output_in(f32))},
    {"routed-scale-late", approximate, "rounded the routed sum before scaling it",
     "Put the routed scaling factor into the weights, and round the sum once.",
     over({{routed_out}}, change<ops::RoutedSum>([](ops::RoutedSum& op, const Site& site) {
         op.late_scale = site.model.config.routed_scale; }))},
    {"shared-scaled", wrong, "applied the routed scaling factor to the shared expert too",
     "The shared expert is added as it is.",
     over({{ffn_out}}, scale_shared_expert)},
    {"shared-per-rank", wrong, "added the shared expert once for each rank",
     "Add the shared expert after the all-reduce, or give each rank only its part of it.",
     shared_on_each_rank()},
    {"shared-add-bf16", approximate, "rounded routed + shared to BF16",
     "Add the routed and shared outputs in FP32.", over({{ffn_out}}, output_in(bf16))},
    {"final-norm-fp32", approximate, "did not narrow the residual before the final norm",
     "Round the residual to BF16, then apply the final norm.",
     over({{final_norm, hidden_norm}, {hidden_norm}}, set(&ops::Norm::input, f32))},
  };
  // clang-format on
}

std::vector<Fault> port_precisions() {
  using namespace fault_edits;
  constexpr Verdict approximate = Verdict::approximate;
  const Taps products = product_taps();

  // clang-format off
  return {
    {"activations-fp32", approximate, "worked in FP32 where the model rounds",
     "Round to BF16 and E4M3 where docs/model.md does, or accept `approximate`.",
     {{computed_taps(), working_in(f32, f32)}, {computed_taps(), working_in(f32, e4m3)}}},
    {"activations-f16", approximate, "worked in F16 where the model uses BF16",
     "Use BF16 for activations and caches, or accept `approximate`.",
     {{computed_taps(), working_in(f16, e4m3)}}},
    {"activations-int8", approximate, "quantised a product's inputs to 8-bit integers",
     "Declare it under product_inputs in the port's profile.",
     {{products, inputs_in(int8_blocks)}, {products, inputs_in(q8_0_blocks)},
      {products, inputs_in({int8, 256})}, {products, inputs_in({int8, whole_row})}}},
    {"activations-fp8", approximate, "quantised a product's inputs to FP8",
     "Declare it under product_inputs in the port's profile.",
     {{products, inputs_in(fp8_blocks)}, {products, inputs_in({e4m3, whole_row})},
      {products, inputs_in(fp8_e8m0_blocks)}, {products, inputs_in(mxfp8_blocks)}}},
    {"activations-mxfp4", approximate, "quantised a product's inputs to MXFP4",
     "Keep activations in BF16, or declare it under product_inputs in the port's profile.",
     over({products}, inputs_in(mxfp4_blocks))},
    {"activations-nvfp4", approximate, "quantised a product's inputs to NVFP4",
     "Keep activations in BF16, or declare it under product_inputs in the port's profile.",
     {{products, inputs_in(nvfp4_blocks)}, {products, inputs_in({e2m1, 16, e4m3, true})}}},
    {"cache-fp8", approximate, "kept keys and values in FP8",
     "Declare it under cache in the port's profile.",
     {{{attn_heads}, cache_in({e4m3})}, {{attn_heads}, cache_in({e5m2})},
      {{attn_heads}, cache_in({e4m3, whole_row})}, {{attn_heads}, cache_in({e4m3}, {})}}},
    {"cache-int8", approximate, "kept keys and values as 8-bit integers",
     "Declare it under cache in the port's profile.",
     {{{attn_heads}, cache_in(int8_blocks)}, {{attn_heads}, cache_in(q8_0_blocks)},
      {{attn_heads}, cache_in({int8, whole_row})}, {{attn_heads}, cache_in(q8_0_blocks.rotated(ggml_hadamard))}}},
    {"cache-4bit", approximate, "kept keys or values in 4 bits",
     "Declare it under cache in the port's profile.", four_bit_caches()},
  };
  // clang-format on
}

}  // namespace

bool Variant::apply(oracle::Recipe& recipe, const Site& site) const {
  if (std::ranges::count(taps, site.id.tap) == 0) return false;
  oracle::Recipe edited = recipe;
  if (!edit(edited, site)) return false;
  recipe = std::move(edited);
  return true;
}

std::optional<oracle::Recipe> Variant::recipe_for(const Graph& graph, NodeId node) const {
  if (std::ranges::count(taps, graph[node].id.tap) == 0) return std::nullopt;
  oracle::Recipe recipe = graph[node].recipe;
  if (!edit(recipe, {graph.model(), graph[node].id})) return std::nullopt;
  return recipe;
}

Variant together(const std::vector<const Variant*>& variants) {
  Variant all{{}, [=](oracle::Recipe& recipe, const Site& site) {
                bool is_changed = false;
                for (const Variant* each : variants) is_changed |= each->apply(recipe, site);
                return is_changed;
              }};
  for (const Variant* each : variants) std::ranges::copy(each->taps, std::back_inserter(all.taps));
  return all;
}

std::vector<Tap> product_taps() {
  using enum Tap;
  return {q_proj,        k_proj,        v_proj,    g_proj,     index_q_proj, index_k_proj,
          index_z,       index_weights, attn_out,  mlp_gate,   mlp_up,       mlp_out,
          router_logits, expert_gate,   expert_up, expert_out, shared_gate,  shared_up,
          shared_out,    logits,        input};
}

const std::vector<Fault>& catalogue() {
  static const std::vector<Fault> faults = [] {
    std::vector<Fault> all;
    // Whole-port precisions come last, so that a more specific cause is named before them.
    for (const auto part : {text_faults, prediction_faults, tower_faults, port_precisions})
      std::ranges::move(part(), std::back_inserter(all));
    return all;
  }();
  return faults;
}

const Fault& unordered_ties() {
  static const Fault fault{
      "regions-tie-order",
      Verdict::wrong,
      "kept other regions than the lowest among equal scores",
      R"(Of equal scores keep the lower ids, or declare "region_ties": "any" in a profile.)",
      {{{Tap::regions}, fault_edits::set(&oracle::ops::SelectRegions::has_free_ties, true)}}};
  return fault;
}

const Fault* cause_named(std::string_view id) {
  for (const std::vector<Fault>* faults : {&catalogue(), &conversion_faults()}) {
    const auto found = std::ranges::find(*faults, id, &Fault::id);
    if (found != faults->end()) return &*found;
  }
  return id == unordered_ties().id ? &unordered_ties() : nullptr;
}

const Fault& fault_named(std::string_view id) {
  const auto found = std::ranges::find(catalogue(), id, &Fault::id);
  if (found != catalogue().end()) return *found;
  throw InputError("fault \"{}\" is unknown, expected an id from docs/faults.md", printable(id));
}

}  // namespace step5
