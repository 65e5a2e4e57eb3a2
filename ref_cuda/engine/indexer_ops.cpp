// The indexer's ops: summaries of regions, their scores, and the choice among them.
#include "ref_cpu/base/error.hpp"
#include "ref_cuda/engine/device_ops.hpp"
#include "ref_cuda/kernels/indexer/indexer.hpp"

namespace step5::cuda {
namespace {

void require_candidates(const Places& queries, Index region, Index regions) {
  if (queries.last() / region <= regions) return;
  throw InputError("position {} has {} regions to choose from, expected {}", queries.last(),
                   regions, queries.last() / region);
}

void require_scorable(const IndexerConfig& indexer, const Tensor& q, const Tensor& weights,
                      const Tensor& summaries) {
  const Heads& heads = indexer.heads;
  if (heads.per_group() > kernels::most_indexer_heads_per_group) {
    throw InputError(
        "sparse_indexer_num_heads gives each group {} heads, expected at most {} on the cuda back "
        "end",
        heads.per_group(), kernels::most_indexer_heads_per_group);
  }
  require_shape(q, q.rows(), heads.count * heads.dim);
  require_shape(weights, q.rows(), heads.count);
  require_shape(summaries, summaries.rows(), heads.dim);
  require_candidates(q.places, indexer.region, summaries.rows());
}

Tensor allocate_selection(const Stream& stream, const IndexerConfig& indexer,
                          const Places& queries) {
  Tensor y = allocate(stream, queries, indexer.heads.groups * (indexer.topk + 1), DType::i32);
  y.lists_every_region = queries.last() / indexer.region <= indexer.topk;
  return y;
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
  require_scorable(op.indexer, q, weights, summaries);
  const PaddedRows queries = operand(q, op.indexer.heads.dim);
  const PaddedRows candidates = operand(summaries, op.indexer.heads.dim);
  Tensor y = result_for(q, op.indexer.heads.groups * summaries.rows(), DType::f32);
  kernels::region_scores(
      queue(),
      {{op.indexer, q.places.on_device(), summaries.rows()}, queries, weights.f32(), candidates},
      watch_.arm(), y.f32());
  return y;
}

Tensor DeviceOps::operator()(const SelectRegions& op, const Tensor& scores) {
  const IndexerConfig& indexer = op.indexer;
  const Index regions = scores.width / indexer.heads.groups;
  require_shape(scores, scores.rows(), indexer.heads.groups * regions);
  require_candidates(scores.places, indexer.region, regions);
  Tensor y = allocate_selection(stream_, indexer, scores.places);
  kernels::select_regions(queue(), {indexer, scores.places.on_device(), regions}, scores.f32(),
                          y.i32());
  return y;
}

Tensor DeviceOps::choose(const RegionScores& op, const Tensor& q, const Tensor& weights,
                         const Tensor& summaries, Index tile_bytes) {
  require_scorable(op.indexer, q, weights, summaries);
  const PaddedRows queries = operand(q, op.indexer.heads.dim);
  const PaddedRows candidates = operand(summaries, op.indexer.heads.dim);
  Tensor y = allocate_selection(stream_, op.indexer, q.places);
  const kernels::Ranking ranking{op.indexer, q.places.on_device(),
                                 q.places.last() / op.indexer.region};
  kernels::choose_regions(queue(), {ranking, queries, weights.f32(), candidates}, watch_.arm(),
                          y.i32(), tile_bytes);
  return y;
}

}  // namespace step5::cuda
