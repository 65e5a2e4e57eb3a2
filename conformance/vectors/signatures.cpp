// What each op takes and gives. docs/vectors.md has the same as a table.
#include <fmt/format.h>

#include "conformance/vectors/history_signatures.hpp"
#include "conformance/vectors/part_signatures.hpp"
#include "ref_cpu/base/limits.hpp"
#include "ref_cpu/formats/numbers.hpp"

namespace step5::vectors {
namespace {

Task embed_task(Operands& in) {
  const Weight table = in.weight("table", DType::bf16, {any_length, any_length});
  const Rows tokens = in.id_rows("tokens", {}, 0, table.spec.rows());
  in.require_rows("table", tokens);
  return {{{Embed{table}, Tap::embed}}, {tokens}, {table.spec.columns()}};
}

template <class AnOp, Tap tap>
Task row_norm_task(Operands& in) {
  const Weight weight = in.weight("weight", DType::f32, {any_length});
  const Shape& row = weight.spec.shape;
  return {{{AnOp{RmsNorm{weight, in.positive("eps")}}, tap}}, {in.rows("x", DType::f32, row)}, row};
}

Task product_task(Operands& in, const Op& op, Tap tap, const Weight& weight) {
  return {{{op, tap}}, {in.rows("x", DType::bf16, {weight.spec.columns()})}, {weight.spec.rows()}};
}

template <class AnOp, Tap tap>
Task plain_product_task(Operands& in) {
  const Weight weight = in.weight("weight", DType::bf16, {any_length, any_length});
  return product_task(in, AnOp{weight}, tap, weight);
}

Task nvfp4_linear_task(Operands& in) {
  const Weight weight = in.nvfp4_weight({any_length, any_length});
  return product_task(in, Linear{weight}, Tap::q_proj, weight);
}

Task scaled_linear_task(Operands& in) {
  const Weight weight = in.weight("weight", DType::bf16, {any_length, any_length});
  return product_task(in, ScaledLinear{{weight}, in.positive("scale")}, Tap::index_weights, weight);
}

Rope read_rope(Operands& in, Index dim) {
  const Rope rope{in.count("rope_span", 0, dim), in.positive("rope_theta")};
  if (rope.span % 2 != 0) in.fail("setting rope_span is {}, expected an even number", rope.span);
  in.read_positions();
  return rope;
}

Task norm_rope_task(Operands& in) {
  const Shape x = in.shape("x", DType::bf16, {any_length, any_length, any_length});
  const NormRope op{{in.weight("weight", DType::f32, {x[2]}), in.positive("eps")},
                    read_rope(in, x[2])};
  return {{{op, Tap::q_rope}}, {in.rows("x", DType::bf16, {x[1], x[2]})}, {x[1], x[2]}};
}

/// Rotating the pairs (1, 0) gives the table. Their mean square and this eps add up to 1.
Task rope_table_task(Operands& in) {
  const Rope rope = read_rope(in, in.count("rope_span", 2, 4096));
  Rows pairs(in.read_positions(), rope.span);
  for (Index row = 0; row < pairs.size(); ++row)
    std::ranges::fill(pairs[row].first(rope.span / 2), 1.0F);
  return {
      {{NormRope{{in.zeros(rope.span), 0.5F}, rope}, Tap::q_rope}}, {pairs}, {2, rope.span / 2}};
}

Task layer_norm_rope_task(Operands& in) {
  const Index dim = in.shape("x", DType::bf16, {any_length, any_length})[1];
  const LayerNormRope op{in.weight("weight", DType::f32, {dim}),
                         in.weight("bias", DType::f32, {dim}), in.positive("eps"),
                         read_rope(in, dim)};
  return {{{op, Tap::index_k}}, {in.rows("x", DType::bf16, {dim})}, {dim}};
}

Task head_gate_task(Operands& in) {
  const Shape x = in.shape("heads", DType::bf16, {any_length, any_length, any_length});
  return {{{HeadGate{}, Tap::attn_gated}},
          {in.rows("heads", DType::bf16, {x[1], x[2]}), in.rows("gates", DType::bf16, {x[1]})},
          {x[1], x[2]}};
}

Task pairwise_task(Operands& in, const Step& step, DType type, const char* first,
                   const char* second) {
  const Rows x = in.rows(first, type, {any_length});
  return {{step}, {x, in.rows(second, type, {x.width()})}, {x.width()}};
}

Task add_task(Operands& in) {
  return pairwise_task(in, {Add{}, Tap::attn_residual}, DType::f32, "a", "b");
}

Task swiglu_task(Operands& in) {
  return pairwise_task(in, {SwiGlu{in.positive("limit")}, Tap::mlp_act}, DType::bf16, "gate", "up");
}

Task top_experts_task(Operands& in) {
  const Rows logits = in.rows("logits", DType::f32, {any_length});
  const TopExperts op{in.weight("bias", DType::f32, {logits.width()}),
                      in.count("slots", 1, logits.width())};
  return {{{op, Tap::router_ids}}, {logits}, {op.slots}};
}

Task router_weights_task(Operands& in) {
  const Rows logits = in.rows("logits", DType::f32, {any_length});
  const Rows ids = in.id_rows("ids", {any_length}, 0, logits.width());
  const RouterWeights op{in.weight("bias", DType::f32, {logits.width()}), in.positive("scale")};
  return {{{op, Tap::router_weights}}, {logits, ids}, {ids.width()}};
}

Task stack_task(Operands& in, const ExpertStack& stack, const std::string& scales) {
  const Rows ids = in.id_rows("ids", {any_length}, 0, stack.values.spec.shape[0]);
  in.require_rows("weight", ids);
  if (in.has(scales)) in.require_rows(scales, ids);
  const bool for_each_slot = in.unchecked("x").shape.size() == 3;
  const Shape x = for_each_slot ? Shape{ids.width(), stack.inputs()} : Shape{stack.inputs()};
  return {{{ExpertLinear{stack}, Tap::expert_out}},
          {in.rows("x", DType::bf16, x), ids},
          {ids.width(), stack.outputs()}};
}

Task expert_linear_task(Operands& in) {
  const bool is_fp8 = in.unchecked("weight").type == DType::e4m3;
  ExpertStack stack{
      in.weight("weight", is_fp8 ? DType::e4m3 : DType::bf16, {any_length, any_length, any_length}),
      {}};
  if (is_fp8) {
    stack.scales = in.weight("scales", DType::f32,
                             {stack.values.spec.shape[0], ceil_div(stack.outputs(), fp8_block),
                              ceil_div(stack.inputs(), fp8_block)});
  }
  return stack_task(in, stack, stack.scales.spec.name);
}

Task nvfp4_expert_linear_task(Operands& in) {
  return stack_task(in, {in.nvfp4_weight({any_length, any_length, any_length}), {}},
                    "weight_scale");
}

Task routed_sum_task(Operands& in) {
  const Shape x = in.shape("outputs", DType::bf16, {any_length, any_length, any_length});
  return {{{RoutedSum{}, Tap::routed_out}},
          {in.rows("outputs", DType::bf16, {x[1], x[2]}), in.rows("weights", DType::f32, {x[1]})},
          {x[2]}};
}

struct Signature {
  std::string_view name;
  Task (*read)(Operands&);
  bool is_optional = false;
};

/// In the model's order.
constexpr Signature signatures[] = {
    {"embed", embed_task},
    {"rms-norm", row_norm_task<RmsNorm, Tap::attn_norm>},
    {"linear", plain_product_task<Linear, Tap::q_proj>},
    {"norm-rope", norm_rope_task},
    {"scaled-linear", scaled_linear_task},
    {"layer-norm-rope", layer_norm_rope_task},
    {"summarize", summarize_task},
    {"region-scores", region_scores_task},
    {"select-regions", select_regions_task},
    {"score-and-select", score_and_select_task},
    {"sliding-attention", sliding_attention_task},
    {"sparse-attention", sparse_attention_task},
    {"head-gate", head_gate_task},
    {"add", add_task},
    {"swiglu", swiglu_task},
    {"router-logits", plain_product_task<RouterLogits, Tap::router_logits>},
    {"top-experts", top_experts_task},
    {"router-weights", router_weights_task},
    {"expert-linear", expert_linear_task},
    {"routed-sum", routed_sum_task},
    {"final-norm", row_norm_task<FinalNorm, Tap::final_norm>},
    {"rope-table", rope_table_task, true},
    {"nvfp4-linear", nvfp4_linear_task, true},
    {"nvfp4-expert-linear", nvfp4_expert_linear_task, true},
    {"mtp-norm-concat", norm_concat_task, true},
    {"vision-positions", positions_task, true},
    {"vision-layer-norm", layer_norm_task, true},
    {"vision-linear", biased_linear_task, true},
    {"vision-rope", grid_rope_task, true},
    {"vision-attention", tile_attention_task, true},
    {"vision-scale", layer_scale_task, true},
    {"vision-gelu", quick_gelu_task, true},
    {"vision-downsample", downsample_task, true}};

std::vector<std::string> names_of(bool optional) {
  std::vector<std::string> names;
  for (const Signature& each : signatures) {
    if (each.is_optional == optional) names.emplace_back(each.name);
  }
  return names;
}

}  // namespace

std::vector<std::string> op_names() { return names_of(false); }
std::vector<std::string> optional_op_names() { return names_of(true); }

Task task_of(const Case& problem) {
  for (const auto& [name, read, is_optional] : signatures) {
    if (name != problem.op) continue;
    const auto operands = std::make_shared<Operands>(problem);
    Task task = read(*operands);
    operands->require_all_used();
    if (TensorSpec{"", DType::f32, task.row}.elements() > limits::count) {
      operands->fail("a row of the output is [{}], expected at most {} elements",
                     fmt::join(task.row, ", "), limits::count);
    }
    task.weights = operands;
    return task;
  }
  throw InputError("op \"{}\" is unknown, expected one of {}, {}", printable(problem.op),
                   fmt::join(op_names(), ", "), fmt::join(optional_op_names(), ", "));
}

}  // namespace step5::vectors
