#include "ref_cuda/memory/plan.hpp"

#include <bit>

#include "ref_cpu/model/passes.hpp"
#include "ref_cuda/kernels/attention/attention.hpp"
#include "ref_cuda/kernels/indexer/indexer.hpp"
#include "ref_cuda/memory/history.hpp"
#include "ref_cuda/memory/layout.hpp"

namespace step5::cuda {
namespace {

constexpr Index bf16_bytes = 2;
constexpr Index f32_bytes = 4;
/// Where there is room. With this many rows the experts are no longer bound by reading weights.
constexpr Index joined_pass_rows = 4 * longest_pass;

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

/// The most scratch space of any kernel that does not grow with the rows: the indexer's,
/// attention's, or an NVFP4 matrix widened.
Index fixed_scratch_bytes(const Config& c, Index pass_rows, Index tokens) {
  Index most_keys = (c.indexer.topk + 1) * c.indexer.region;
  for (const LayerConfig& layer : c.layers)
    most_keys = std::max(most_keys, c.is_sparse(layer) ? c.window : c.window_of(layer));
  const Index seen = std::min(tokens, most_keys);
  const Index widened =
      std::max(c.dense_width, c.heads.count * c.heads.dim) * c.hidden * bf16_bytes;
  return std::max({kernels::score_scratch_bytes(c.indexer, pass_rows, tokens),
                   kernels::attention_scratch_bytes(c.heads, pass_rows, seen),
                   c.has_nvfp4 ? widened : 0});
}

Index key_and_value_bytes(const Config& c, Index rows) {
  return 2 * rows * c.heads.groups * c.heads.dim * bf16_bytes;
}

Index full_layers(const Config& c) {
  return std::ranges::count(c.layers, true, &LayerConfig::full_attention);
}

/// What stays on the device however long the sequence: windows and summaries.
Index fixed_cache_bytes(const Config& c, Index pass_rows, Index tokens, bool one_layer) {
  const Index full = full_layers(c);
  const Index sliding = std::ssize(c.layers) + c.stages - full;
  const Index window =
      key_and_value_bytes(c, std::min(c.window + pass_rows, tokens) + History::spare_rows);
  const Index windows = (one_layer ? 2 + c.stages : sliding + 1) * window;
  if (c.indexer.region == 0) return windows;
  const Index regions = tokens / c.indexer.region;
  const Index indexer = (regions + 2 * (pass_rows + c.indexer.region + History::spare_rows)) *
                        c.indexer.heads.dim * bf16_bytes;
  return windows + (one_layer ? 1 : full + 1) * indexer;
}

/// The full layers' keys and values. One that grows is held twice for a moment.
Index growing_cache_bytes(const Config& c, Index tokens, bool one_layer) {
  const Index layer = full_layers(c) > 0 ? key_and_value_bytes(c, tokens) : 0;
  return one_layer ? layer : full_layers(c) * layer + layer / 2;
}

struct WeightBytes {
  explicit WeightBytes(const Model& model)
      : dense(matrix_bytes(model.embedding) + matrix_bytes(model.lm_head)),
        largest_layer(std::max(matrix_bytes(model.embedding), matrix_bytes(model.lm_head))) {
    for (const LayerWeights& layer : model.layers) {
      dense += dense_bytes(layer);
      largest_layer = std::max(largest_layer, dense_bytes(layer));
    }
    for (const StageWeights& stage : model.stages) {
      const Index bytes =
          matrix_bytes(stage.input) + dense_bytes(stage.layer) + matrix_bytes(stage.head);
      dense += bytes;
      largest_layer = std::max(largest_layer, bytes + matrix_bytes(model.embedding));
    }
    for (const ExpertStack& stack : stacks_of(model, 0, std::ssize(model.layers))) {
      const MatrixLayout layout(stack);
      experts += layout.count * layout.bytes;
      one_token = std::max(one_token, 3 * model.config.slots * layout.bytes);
    }
  }

  Index dense;
  Index largest_layer;  ///< without its experts
  Index experts = 0;
  Index one_token = 0;  ///< the experts that it uses in a layer
};

}  // namespace

std::vector<ExpertStack> stacks_of(const Model& model, Index first, Index end) {
  std::vector<ExpertStack> stacks;
  for (Index layer = first; layer < end; ++layer) {
    const FeedForward<ExpertStack>& experts = model.layers[layer].experts;
    if (experts.gate.values) stacks.insert(stacks.end(), {experts.gate, experts.up, experts.down});
  }
  return stacks;
}

MemoryPlan plan_memory(const Model& model, const MemoryOptions& options, Index budget, Index tokens,
                       bool whole) {
  const Config& c = model.config;
  const WeightBytes weights(model);
  const Index row_bytes = working_row_bytes(c);
  const auto doubled = static_cast<Index>(std::bit_ceil(static_cast<std::uint64_t>(tokens) + 1));
  MemoryPlan plan;
  plan.tokens = whole ? tokens : std::min(std::max(doubled, longest_pass), c.max_positions);
  plan.waiting_bytes =
      std::min(budget / 16, (whole ? longest_pass : plan.tokens) * c.hidden * f32_bytes);
  const Index caches = growing_cache_bytes(c, plan.tokens, whole);
  const auto working_bytes = [&](Index pass_rows) {
    return pass_rows * row_bytes + fixed_scratch_bytes(c, pass_rows, plan.tokens);
  };
  const auto room_with = [&](Index pass_rows) {
    const Index slack = budget / 64;  // for the pool's spare blocks and rounding, and small tensors
    return budget - slack - working_bytes(pass_rows) - plan.waiting_bytes -
           fixed_cache_bytes(c, pass_rows, plan.tokens, whole);
  };

  const bool ample =
      !whole && room_with(joined_pass_rows) >= weights.dense + weights.experts + caches;
  plan.pass_rows =
      ample ? joined_pass_rows : std::clamp<Index>(budget / 16 / row_bytes, 1, longest_pass);
  plan.working_bytes = working_bytes(std::min(plan.pass_rows, plan.tokens));
  Index room = room_with(std::min(plan.pass_rows, plan.tokens));
  if (whole || room < weights.dense + std::min(weights.one_token, weights.experts)) {
    plan.weights = Residence::one_layer;
    room -= weights.largest_layer;
  } else if (options.expert_slots > 0 || room < weights.dense + weights.experts) {
    plan.weights = Residence::dense;
    room -= weights.dense;
  } else {
    room -= weights.dense + weights.experts;
  }

  const bool shared_with_slots = plan.weights != Residence::all && weights.experts > 0;
  plan.caches_on_host = options.host_cache || caches > (shared_with_slots ? room / 2 : room);
  if (shared_with_slots) plan.slot_bytes = room - (plan.caches_on_host ? 0 : caches);
  return plan;
}

}  // namespace step5::cuda
