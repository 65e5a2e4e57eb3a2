#include "ref_cuda/memory/plan.hpp"

#include "ref_cuda/memory/history.hpp"
#include "ref_cuda/memory/layout.hpp"

namespace step5::cuda {
namespace {

constexpr Index bf16_bytes = 2;
constexpr Index f32_bytes = 4;
constexpr Index longest_planned_pass = 4096;
/// The indexer's tile of scores.
constexpr Index most_score_bytes = 256 * mebibyte;

Index matrix_bytes(const Weight& weight) { return weight ? MatrixLayout({weight, {}}).bytes : 0; }

/// All but the routed experts' values.
Index dense_bytes(const LayerWeights& w) {
  Index bytes = 0;
  for (const Weight* weight : {&w.q, &w.k, &w.v, &w.g, &w.o, &w.indexer.q, &w.indexer.k,
                               &w.indexer.z, &w.indexer.w, &w.mlp.gate, &w.mlp.up, &w.mlp.down,
                               &w.router, &w.shared.gate, &w.shared.up, &w.shared.down}) {
    bytes += matrix_bytes(*weight);
  }
  return bytes + (w.experts.gate.is_fp8() ? 3 * w.experts.gate.scales.spec.bytes() : 0);
}

/// An upper bound on what half a layer holds for each row, the kernels' scratch space included.
Index working_row_bytes(const Config& c) {
  const Heads& index = c.indexer.heads;
  const Index attention = 4 * (c.heads.count + c.heads.groups) * c.heads.dim +
                          3 * (index.count + 2) * index.dim +
                          2 * index.groups * (c.indexer.topk + 1);
  const Index experts = c.slots * (5 * c.expert_width + 2 * c.hidden) + 3 * c.shared_width;
  return bf16_bytes * std::max({attention, experts, 3 * c.dense_width}) + 6 * f32_bytes * c.hidden;
}

Index key_and_value_bytes(const Config& c, Index rows) {
  return 2 * History::capacity_for(rows) * c.heads.groups * c.heads.dim * bf16_bytes;
}

Index full_layers(const Config& c) {
  return std::ranges::count(c.layers, true, &LayerConfig::full_attention);
}

/// What stays on the device however long the sequence: windows, summaries and scores.
Index fixed_cache_bytes(const Config& c, Index pass_rows, Index tokens, bool one_layer) {
  const Index full = full_layers(c);
  const Index sliding = std::ssize(c.layers) - full;
  const Index window = key_and_value_bytes(c, std::min(c.window + pass_rows, c.max_positions));
  if (full == 0) return (one_layer ? 2 : sliding + 1) * window;
  const Index regions = tokens / c.indexer.region;
  const Index indexer = (History::capacity_for(regions) + 2 * History::capacity_for(pass_rows)) *
                        c.indexer.heads.dim * bf16_bytes;
  const Index scores =
      std::min(most_score_bytes, pass_rows * c.indexer.heads.groups * regions * f32_bytes);
  return scores + (one_layer ? 2 * window + indexer : (sliding + 1) * window + full * indexer);
}

}  // namespace

std::vector<ExpertStack> stacks_of(const Model& model, Index first, Index end) {
  std::vector<ExpertStack> stacks;
  for (Index layer = first; layer < end; ++layer) {
    const FeedForward<ExpertStack>& experts = model.layers[layer].experts;
    if (experts.gate.values) stacks.insert(stacks.end(), {experts.gate, experts.up, experts.down});
  }
  return stacks;
}

Index growing_cache_bytes(const Config& config, Index tokens, bool one_layer) {
  const Index layers = full_layers(config);
  return (one_layer ? std::min<Index>(layers, 1) : layers) * key_and_value_bytes(config, tokens);
}

MemoryPlan plan_memory(const Model& model, const MemoryOptions& options, Index budget, Index tokens,
                       bool whole) {
  const Config& c = model.config;
  Index all_dense = matrix_bytes(model.embedding) + matrix_bytes(model.lm_head);
  Index largest_dense = std::max(matrix_bytes(model.embedding), matrix_bytes(model.lm_head));
  for (const LayerWeights& layer : model.layers) {
    all_dense += dense_bytes(layer);
    largest_dense = std::max(largest_dense, dense_bytes(layer));
  }
  Index all_experts = 0;
  Index one_token = 0;  // the experts that a token uses in a layer
  for (const ExpertStack& stack : stacks_of(model, 0, std::ssize(model.layers))) {
    const MatrixLayout layout(stack);
    all_experts += layout.count * layout.bytes;
    one_token = std::max(one_token, 3 * c.slots * layout.bytes);
  }

  MemoryPlan plan;
  const Index row_bytes = working_row_bytes(c);
  plan.pass_rows = std::clamp<Index>(budget / 16 / row_bytes, 1,
                                     std::min(longest_planned_pass, c.max_positions));
  plan.waiting_bytes = whole
                           ? std::min(budget / 16, longest_planned_pass * c.hidden * f32_bytes)
                           : std::min(budget / 16, tokens * c.hidden * f32_bytes + 128 * mebibyte);
  const Index slack = budget / 64;  // for the pool's spare blocks and rounding, and small tensors
  const Index usable = budget - slack - plan.pass_rows * row_bytes - plan.waiting_bytes -
                       fixed_cache_bytes(c, plan.pass_rows, tokens, whole);

  const Index caches = growing_cache_bytes(c, tokens, whole);
  if (whole || usable < all_dense + one_token) {
    plan.weights = Residence::one_layer;
  } else if (options.expert_slots > 0 || usable < all_dense + all_experts + caches) {
    plan.weights = Residence::dense;
  }
  const Index rest = usable - (plan.weights == Residence::one_layer ? largest_dense : all_dense);
  if (plan.weights == Residence::all || all_experts == 0) {
    plan.cache_bytes = rest - all_experts;
  } else {
    // A slot that is missing costs a copy, and a cache on the host a copy in every step.
    const Index wanted = whole ? caches : std::max(2 * caches, rest / 16);
    plan.cache_bytes = caches <= rest / 2 ? std::min(wanted, rest / 2) : 0;
    plan.slot_bytes = rest - plan.cache_bytes;
  }
  if (options.host_cache) plan.cache_bytes = 0;
  return plan;
}

}  // namespace step5::cuda
