// What each op takes and gives. docs/vectors.md has the same as a table.
#include <fmt/format.h>

#include "conformance/vectors/task.hpp"
#include "ref_cpu/formats/numbers.hpp"
#include "ref_cpu/scalar/indexer.hpp"

namespace step5::vectors {
namespace {

constexpr Index any = any_length;

Task embed_task(Operands& in) {
  const Weight table = in.weight("table", DType::bf16, {any, any});
  const Rows tokens = in.id_rows("tokens", {}, 0, table.spec.rows());
  in.require_rows("table", tokens);
  return {{{Embed{table}, Tap::embed}}, {tokens}, {table.spec.columns()}};
}

template <class AnOp, Tap tap>
Task row_norm_task(Operands& in) {
  const Weight weight = in.weight("weight", DType::f32, {any});
  const Shape& row = weight.spec.shape;
  return {{{AnOp{RmsNorm{weight, in.positive("eps")}}, tap}}, {in.rows("x", DType::f32, row)}, row};
}

Task product_task(Operands& in, const Op& op, Tap tap, const Weight& weight) {
  return {{{op, tap}}, {in.rows("x", DType::bf16, {weight.spec.columns()})}, {weight.spec.rows()}};
}

template <class AnOp, Tap tap>
Task plain_product_task(Operands& in) {
  const Weight weight = in.weight("weight", DType::bf16, {any, any});
  return product_task(in, AnOp{weight}, tap, weight);
}

Task scaled_linear_task(Operands& in) {
  const Weight weight = in.weight("weight", DType::bf16, {any, any});
  return product_task(in, ScaledLinear{{weight}, in.positive("scale")}, Tap::index_weights, weight);
}

Rope read_rope(Operands& in, Index dim) {
  const Rope rope{in.count("rope_span", 0, dim), in.positive("rope_theta")};
  if (rope.span % 2 != 0) in.fail("setting rope_span is {}, expected an even number", rope.span);
  in.read_positions();
  return rope;
}

Task norm_rope_task(Operands& in) {
  const Shape x = in.shape("x", DType::bf16, {any, any, any});
  const NormRope op{{in.weight("weight", DType::f32, {x[2]}), in.positive("eps")},
                    read_rope(in, x[2])};
  return {{{op, Tap::q_rope}}, {in.rows("x", DType::bf16, {x[1], x[2]})}, {x[1], x[2]}};
}

Task layer_norm_rope_task(Operands& in) {
  const Index dim = in.shape("x", DType::bf16, {any, any})[1];
  const LayerNormRope op{in.weight("weight", DType::f32, {dim}),
                         in.weight("bias", DType::f32, {dim}), in.positive("eps"),
                         read_rope(in, dim)};
  return {{{op, Tap::index_k}}, {in.rows("x", DType::bf16, {dim})}, {dim}};
}

Index read_region(Operands& in) {
  const Index region = in.count("region", 1, 64);
  if (64 % region != 0) in.fail("setting region is {}, expected a power of two", region);
  return region;
}

Task summarize_task(Operands& in) {
  const Index region = read_region(in);
  const Positions positions = in.read_positions();
  if (scalar::complete_regions(positions, region).empty()) {
    in.fail("input positions completes no region, expected at least one");
  }
  if (in.has("passes")) {
    const std::vector<Index> passes = in.ids("passes", {any}, 1, max_id);
    if (std::accumulate(passes.begin(), passes.end(), Index{0}) != std::ssize(positions)) {
      in.fail("input passes has another sum, expected the {} rows of keys", positions.size());
    }
  }
  const Rows keys = in.rows("keys", DType::bf16, {any});
  const Shape row{keys.width()};
  return {{{Summarize{region}, Tap::summaries}}, {keys, in.rows("z", DType::bf16, row)}, row};
}

Heads heads_of(const Operands& in, const Shape& q, Index groups) {
  if (q[1] % groups != 0) in.fail("input q has {} heads, expected a multiple of {}", q[1], groups);
  return {q[1], groups, q[2]};
}

void require_candidates(const Operands& in, const char* name, Index given, Index needed) {
  if (given < needed) in.fail("input {} has {} regions, expected at least {}", name, given, needed);
}

Task region_scores_task(Operands& in) {
  const Heads heads =
      heads_of(in, in.shape("q", DType::bf16, {any, any, any}), in.count("groups", 1));
  const IndexerConfig indexer{.heads = heads, .region = read_region(in)};
  const Rows summaries = in.table("summaries", DType::e4m3, {any, heads.dim});
  require_candidates(in, "summaries", summaries.size(),
                     in.read_positions().back() / indexer.region);
  return {{{RegionScores{indexer}, Tap::region_scores}},
          {in.rows("q", DType::bf16, {heads.count, heads.dim}),
           in.rows("weights", DType::f32, {heads.count}), summaries},
          {heads.groups, summaries.size()},
          summaries.size() * indexer.region};
}

void add_selection(Operands& in, IndexerConfig indexer, Task& task) {
  indexer.topk = in.count("topk", 1, Index{1} << 18);
  task.steps.push_back({SelectRegions{indexer}, Tap::regions});
  task.row = {indexer.heads.groups, indexer.topk + 1};
}

Task select_regions_task(Operands& in) {
  const Shape scores = in.shape("scores", DType::f32, {any, any, any});
  const IndexerConfig indexer{.heads = {scores[1], scores[1], 0}, .region = read_region(in)};
  require_candidates(in, "scores", scores[2], in.read_positions().back() / indexer.region);
  Task task{.inputs = {in.rows("scores", DType::f32, {scores[1], scores[2]})},
            .tokens = scores[2] * indexer.region};
  add_selection(in, indexer, task);
  return task;
}

Task score_and_select_task(Operands& in) {
  Task task = region_scores_task(in);
  add_selection(in, std::get<RegionScores>(task.steps.front().op).indexer, task);
  return task;
}

/// A task with everything but its step.
std::pair<Heads, Task> attention_operands(Operands& in) {
  const Shape q = in.shape("q", DType::bf16, {any, any, any});
  const Heads heads = heads_of(in, q, in.shape("keys", DType::bf16, {any, any, q[2]})[1]);
  in.read_positions();
  Task task{.row = {heads.count, heads.dim}};
  task.inputs.push_back(in.rows("q", DType::bf16, task.row));
  task.inputs.push_back(in.cache("keys", {heads.groups, heads.dim}));
  task.inputs.push_back(in.cache("values", {heads.groups, heads.dim}));
  return {heads, std::move(task)};
}

void require_cached(const Operands& in, const Task& task, Index first, Index last) {
  for (Index key = first; key <= last; ++key) {
    if (task.inputs[1].contains(key) && task.inputs[2].contains(key)) continue;
    in.fail("the caches lack position {}, expected every key that is attended to", key);
  }
}

Task sliding_attention_task(Operands& in) {
  auto [heads, task] = attention_operands(in);
  const Index window = in.count("window", 1);
  for (const Index position : task.inputs[0].positions()) {
    require_cached(in, task, Reach::window(window).earliest(position), position);
  }
  task.steps = {{SlidingAttention{heads, window}, Tap::attn_heads}};
  return std::move(task);
}

Task sparse_attention_task(Operands& in) {
  auto [heads, task] = attention_operands(in);
  const Index region = read_region(in);
  const Rows regions = in.id_rows("regions", {heads.groups, any}, -1, max_id);
  for (Index line = 0; line < regions.size() * heads.groups; ++line) {
    const Index position = regions.position(line / heads.groups);
    const auto list = part(regions.values(), line, regions.width() / heads.groups);
    const std::vector<Index> ids(list.begin(), std::ranges::find(list, -1.0F));
    if (ids.empty() || ids.back() != position / region ||
        std::ranges::adjacent_find(ids, std::greater_equal()) != ids.end() ||
        std::ranges::count(list, -1.0F) + ids.size() != list.size()) {
      in.fail(
          "input regions is out of order at position {}, expected past regions ascending, the "
          "query's own, then -1",
          position);
    }
    for (const Index id : ids) {
      require_cached(in, task, id * region, std::min(position, (id + 1) * region - 1));
    }
  }
  task.inputs.push_back(regions);
  task.steps = {{SparseAttention{heads, region}, Tap::attn_heads}};
  return std::move(task);
}

Task head_gate_task(Operands& in) {
  const Shape x = in.shape("heads", DType::bf16, {any, any, any});
  return {{{HeadGate{}, Tap::attn_gated}},
          {in.rows("heads", DType::bf16, {x[1], x[2]}), in.rows("gates", DType::bf16, {x[1]})},
          {x[1], x[2]}};
}

Task pairwise_task(Operands& in, const Step& step, DType type, const char* first,
                   const char* second) {
  const Rows x = in.rows(first, type, {any});
  return {{step}, {x, in.rows(second, type, {x.width()})}, {x.width()}};
}

Task add_task(Operands& in) {
  return pairwise_task(in, {Add{}, Tap::attn_residual}, DType::f32, "a", "b");
}

Task swiglu_task(Operands& in) {
  return pairwise_task(in, {SwiGlu{in.positive("limit")}, Tap::mlp_act}, DType::bf16, "gate", "up");
}

Task top_experts_task(Operands& in) {
  const Rows logits = in.rows("logits", DType::f32, {any});
  const TopExperts op{in.weight("bias", DType::f32, {logits.width()}),
                      in.count("slots", 1, logits.width())};
  return {{{op, Tap::router_ids}}, {logits}, {op.slots}};
}

Task router_weights_task(Operands& in) {
  const Rows logits = in.rows("logits", DType::f32, {any});
  const Rows ids = in.id_rows("ids", {any}, 0, logits.width());
  const RouterWeights op{in.weight("bias", DType::f32, {logits.width()}), in.positive("scale")};
  return {{{op, Tap::router_weights}}, {logits, ids}, {ids.width()}};
}

Task expert_linear_task(Operands& in) {
  const bool is_fp8 = in.unchecked("weight").type == DType::e4m3;
  ExpertStack stack{in.weight("weight", is_fp8 ? DType::e4m3 : DType::bf16, {any, any, any}), {}};
  const Index experts = stack.values.spec.shape[0];
  const Rows ids = in.id_rows("ids", {any}, 0, experts);
  in.require_rows("weight", ids);
  if (is_fp8) {
    stack.scales = in.weight(
        "scales", DType::f32,
        {experts, ceil_div(stack.outputs(), fp8_block), ceil_div(stack.inputs(), fp8_block)});
    in.require_rows("scales", ids);
  }
  const bool for_each_slot = in.unchecked("x").shape.size() == 3;
  const Shape x = for_each_slot ? Shape{ids.width(), stack.inputs()} : Shape{stack.inputs()};
  return {{{ExpertLinear{stack}, Tap::expert_out}},
          {in.rows("x", DType::bf16, x), ids},
          {ids.width(), stack.outputs()}};
}

Task routed_sum_task(Operands& in) {
  const Shape x = in.shape("outputs", DType::bf16, {any, any, any});
  return {{{RoutedSum{}, Tap::routed_out}},
          {in.rows("outputs", DType::bf16, {x[1], x[2]}), in.rows("weights", DType::f32, {x[1]})},
          {x[2]}};
}

/// In the model's order.
constexpr std::pair<std::string_view, Task (*)(Operands&)> signatures[] = {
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
    {"final-norm", row_norm_task<FinalNorm, Tap::final_norm>}};

}  // namespace

std::vector<std::string> op_names() {
  std::vector<std::string> names;
  for (const auto& [name, read] : signatures) names.emplace_back(name);
  return names;
}

Task task_of(const Case& problem) {
  for (const auto& [name, read] : signatures) {
    if (name != problem.op) continue;
    const auto operands = std::make_shared<Operands>(problem);
    Task task = read(*operands);
    operands->require_all_used();
    task.weights = operands;
    return task;
  }
  throw InputError("op \"{}\" is unknown, expected one of {}", printable(problem.op),
                   fmt::join(op_names(), ", "));
}

}  // namespace step5::vectors
