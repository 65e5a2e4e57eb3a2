// The indexer at the release's sizes.
#include "fixtures/synthetic.hpp"
#include "ref_cpu/vector/cpu.hpp"
#include "ref_cuda/bench/drawn_tensors.hpp"
#include "ref_cuda/engine/device.hpp"
#include "ref_cuda/engine/device_ops.hpp"
#include "ref_cuda/timings.hpp"

namespace step5::cuda {
namespace {

constexpr IndexerConfig timed_indexer{.heads = {16, 4, 256}, .region = 8, .topk = 512};
constexpr Index whole_context = 1 << 20;

void require_selection(const Rows& got, const IndexerConfig& indexer, const Rows& scores,
                       const std::string& work) {
  const Rows expected = cpu::evaluator()(SelectRegions{indexer}, {&scores});
  require_cpu_values(work, got.values(), expected.values());
}

/// Scores and selection for the last `rows` of `tokens`.
Timing time_choice(DeviceOps& ops, const std::string& work, Index rows, Index tokens) {
  const Stream& stream = ops.stream();
  const RegionScores op{timed_indexer};
  const Heads& heads = op.indexer.heads;
  const Places places(tokens - rows, rows);
  const Tensor q = drawn_tensor(stream, "q", places, heads.count * heads.dim, DType::bf16);
  const Tensor weights = drawn_tensor(stream, "weights", places, heads.count, DType::f32);
  const Tensor summaries =
      allocate(stream, Places(0, tokens / op.indexer.region), heads.dim, DType::bf16);
  kernels::draw(stream.queue(), distribution(default_seed, "summaries", 0, 1), DType::e4m3,
                DType::bf16, summaries.elements(), summaries.bf16());

  const Tensor chosen = ops.choose(op, q, weights, summaries);
  const Rows some_q = some_rows_of(stream, q);
  const Rows some_weights = some_rows_of(stream, weights);
  const Rows all_summaries = download(stream, summaries);
  require_selection(some_rows_of(stream, chosen), op.indexer,
                    cpu::evaluator()(op, {&some_q, &some_weights, &all_summaries}), work);

  double pairs = 0;
  for (const Index position : places.on_host()) {
    const Index candidates = position / op.indexer.region;
    pairs += static_cast<double>(candidates);
  }
  return {.work = work,
          .seconds = device_seconds(stream, [&] { ops.choose(op, q, weights, summaries); }),
          .bytes = bytes_of(q) + bytes_of(weights) + bytes_of(summaries) + bytes_of(chosen),
          .operations = 2 * pairs * static_cast<double>(q.width)};
}

Timing time_selection(DeviceOps& ops) {
  constexpr Index rows = 4096;
  const Stream& stream = ops.stream();
  SelectRegions op{timed_indexer};
  op.indexer.heads = {1, 1, 1};
  // Every row has all the regions to choose from.
  op.indexer.region = rows;
  const Index regions = whole_context / timed_indexer.region;
  const Tensor scores =
      drawn_tensor(stream, "scores", Places(regions * rows, rows), regions, DType::f32);
  const Tensor chosen = ops(op, scores);
  require_selection(some_rows_of(stream, chosen), op.indexer, some_rows_of(stream, scores),
                    selection_work);
  return {.work = selection_work,
          .seconds = device_seconds(stream, [&] { ops(op, scores); }),
          .bytes = bytes_of(scores) + bytes_of(chosen)};
}

}  // namespace

std::vector<Timing> time_indexer() {
  DeviceOps ops(needs_emulation(Dot16::probed));
  return {time_choice(ops, "indexer, one query at 4096 tokens", 1, 4096),
          time_choice(ops, "indexer, one query at 32768 tokens", 1, 32768),
          time_choice(ops, longest_query_work, 1, whole_context),
          time_choice(ops, indexer_prefill_work, 32768, 32768),
          time_choice(ops, "indexer, the last 4096 of 1M tokens", 4096, whole_context),
          time_selection(ops)};
}

}  // namespace step5::cuda
