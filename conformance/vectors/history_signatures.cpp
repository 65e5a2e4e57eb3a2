#include "conformance/vectors/history_signatures.hpp"

#include "ref_cpu/scalar/indexer.hpp"

namespace step5::vectors {
namespace {

Index read_region(Operands& in) {
  const Index region = in.count("region", 1, 64);
  if (64 % region != 0) in.fail("setting region is {}, expected a power of two", region);
  return region;
}

Heads heads_of(const Operands& in, const Shape& q, Index groups) {
  if (q[1] % groups != 0) in.fail("input q has {} heads, expected a multiple of {}", q[1], groups);
  return {q[1], groups, q[2]};
}

void require_candidates(const Operands& in, const char* name, Index given, Index needed) {
  if (given < needed) in.fail("input {} has {} regions, expected at least {}", name, given, needed);
}

void add_selection(Operands& in, IndexerConfig indexer, Task& task) {
  indexer.topk = in.count("topk", 1, Index{1} << 18);
  task.steps.push_back({SelectRegions{indexer}, Tap::regions});
  task.row = {indexer.heads.groups, indexer.topk + 1};
}

/// A task with everything but its step.
std::pair<Heads, Task> attention_operands(Operands& in) {
  const Shape q = in.shape("q", DType::bf16, {any_length, any_length, any_length});
  const Heads heads =
      heads_of(in, q, in.shape("keys", DType::bf16, {any_length, any_length, q[2]})[1]);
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

}  // namespace

Task summarize_task(Operands& in) {
  const Index region = read_region(in);
  const Positions positions = in.read_positions();
  if (scalar::complete_regions(positions, region).empty()) {
    in.fail("input positions completes no region, expected at least one");
  }
  if (in.has("passes")) {
    const std::vector<Index> passes = in.ids("passes", {any_length}, 1, max_id);
    if (std::accumulate(passes.begin(), passes.end(), Index{0}) != std::ssize(positions)) {
      in.fail("input passes has another sum, expected the {} rows of keys", positions.size());
    }
  }
  const Rows keys = in.rows("keys", DType::bf16, {any_length});
  const Shape row{keys.width()};
  return {{{Summarize{region}, Tap::summaries}}, {keys, in.rows("z", DType::bf16, row)}, row};
}

Task region_scores_task(Operands& in) {
  const Heads heads = heads_of(in, in.shape("q", DType::bf16, {any_length, any_length, any_length}),
                               in.count("groups", 1));
  const IndexerConfig indexer{.heads = heads, .region = read_region(in)};
  const Rows summaries = in.table("summaries", DType::e4m3, {any_length, heads.dim});
  require_candidates(in, "summaries", summaries.size(),
                     in.read_positions().back() / indexer.region);
  return {{{RegionScores{indexer}, Tap::region_scores}},
          {in.rows("q", DType::bf16, {heads.count, heads.dim}),
           in.rows("weights", DType::f32, {heads.count}), summaries},
          {heads.groups, summaries.size()},
          summaries.size() * indexer.region};
}

Task select_regions_task(Operands& in) {
  const Shape scores = in.shape("scores", DType::f32, {any_length, any_length, any_length});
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
  const Rows regions = in.id_rows("regions", {heads.groups, any_length}, -1, max_id);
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

}  // namespace step5::vectors
