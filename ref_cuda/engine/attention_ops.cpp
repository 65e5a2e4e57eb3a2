// The ops that look back: the indexer and attention.
#include <bit>

#include "ref_cpu/base/error.hpp"
#include "ref_cuda/engine/device_ops.hpp"
#include "ref_cuda/kernels/attention/attention.hpp"
#include "ref_cuda/kernels/indexer/indexer.hpp"

namespace step5::cuda {
namespace {

void require_candidates(const Places& queries, Index region, Index regions) {
  if (queries.last() / region <= regions) return;
  throw InputError("position {} has {} regions to choose from, expected {}", queries.last(),
                   regions, queries.last() / region);
}

/// A window need not start where a segment does.
kernels::Attention window_attention(Heads heads, Index window, const Places& queries) {
  const Index touched = ceil_div(window - 1, segment_slots) + 1;
  return {.heads = heads,
          .window = window,
          .segments = std::min(touched, queries.last() / segment_slots + 1)};
}

}  // namespace

// The history starts with a region's first token.
Tensor DeviceOps::operator()(const Summarize& op, const Tensor& keys, const Tensor& z) {
  require_shape(z, keys.rows(), keys.width);
  const Places regions(keys.places.first() / op.region, keys.rows() / op.region);
  Tensor y = allocate(stream_, regions, keys.width, DType::bf16);
  kernels::summarize(queue(), keys.bf16(), z.bf16(), y.rows(), op.region, y.width, y.bf16());
  return y;
}

Tensor DeviceOps::operator()(const RegionScores& op, const Tensor& q, const Tensor& weights,
                             const Tensor& summaries) {
  const Heads& heads = op.indexer.heads;
  if (heads.per_group() > kernels::most_indexer_heads_per_group) {
    throw InputError(
        "sparse_indexer_num_heads gives each group {} heads, expected at most {} on the cuda back "
        "end",
        heads.per_group(), kernels::most_indexer_heads_per_group);
  }
  require_shape(q, q.rows(), heads.count * heads.dim);
  require_shape(weights, q.rows(), heads.count);
  require_shape(summaries, summaries.rows(), heads.dim);
  require_candidates(q.places, op.indexer.region, summaries.rows());

  const Tensor rounded = result_for(q, q.width);
  kernels::round_to_fp8(queue(), q.bf16(), q.elements(), rounded.bf16());
  const PaddedRows queries = operand(rounded, heads.dim);
  const PaddedRows candidates = operand(summaries, heads.dim);
  Tensor y = result_for(q, heads.groups * summaries.rows(), DType::f32);
  kernels::region_scores(
      queue(),
      {op.indexer, q.places.on_device(), queries, weights.f32(), candidates, summaries.rows()},
      watch_.arm(), y.f32());
  return y;
}

Tensor DeviceOps::operator()(const SelectRegions& op, const Tensor& scores) {
  const IndexerConfig& indexer = op.indexer;
  const Index regions = scores.width / indexer.heads.groups;
  require_shape(scores, scores.rows(), indexer.heads.groups * regions);
  require_candidates(scores.places, indexer.region, regions);
  Tensor y = result_for(scores, indexer.heads.groups * (indexer.topk + 1), DType::i32);
  kernels::select_regions(queue(), indexer, scores.places.on_device(), scores.f32(), regions,
                          y.i32());
  y.lists_every_region = scores.places.last() / indexer.region <= indexer.topk;
  return y;
}

Tensor DeviceOps::attend(kernels::Attention attention, const Tensor& q, const Tensor& keys,
                         const Tensor& values) {
  const Heads& heads = attention.heads;
  require_shape(q, q.rows(), heads.count * heads.dim);
  require_shape(keys, keys.rows(), heads.groups * heads.dim);
  require_shape(values, keys.rows(), keys.width);
  const PaddedRows query_rows = operand(q, heads.dim);
  const PaddedRows key_rows = operand(keys, heads.dim);
  const PaddedRows value_rows = operand(values, heads.dim);
  attention.rows = q.places.on_device();
  attention.queries = query_rows;
  attention.keys = key_rows;
  attention.values = value_rows;
  attention.first_key = keys.places.first();

  const Memory scratch =
      stream_.allocate(kernels::attention_scratch(queue(), attention) * size_of(DType::f32));
  Tensor y = result_for(q, q.width);
  kernels::attend(queue(), attention, scratch.as<float>(), y.bf16());
  return y;
}

Tensor DeviceOps::operator()(const SlidingAttention& op, const Tensor& q, const Tensor& keys,
                             const Tensor& values) {
  return attend(window_attention(op.heads, op.window, q.places), q, keys, values);
}

Tensor DeviceOps::operator()(const SparseAttention& op, const Tensor& q, const Tensor& keys,
                             const Tensor& values, const Tensor& regions) {
  // Then each key's slot is its position, as in an endless window, and queries can share keys.
  if (regions.lists_every_region) {
    return attend(window_attention(op.heads, q.places.last() + 1, q.places), q, keys, values);
  }
  const auto region = static_cast<std::uint64_t>(op.region);
  if (!std::has_single_bit(region)) {
    throw InputError("region_block_size is {}, expected a power of two", op.region);
  }
  const Index listed = regions.width / op.heads.groups;
  require_shape(regions, q.rows(), op.heads.groups * listed);
  return attend({.heads = op.heads,
                 .regions = regions.i32(),
                 .listed = listed,
                 .region_bits = std::countr_zero(region),
                 .segments = ceil_div(listed * op.region, segment_slots)},
                q, keys, values);
}

}  // namespace step5::cuda
