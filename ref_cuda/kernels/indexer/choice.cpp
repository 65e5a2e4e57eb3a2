// Scores and selection together, so that the scores of a long pass never exist all at once.
#include <algorithm>

#include "ref_cuda/kernels/indexer/indexer.hpp"

namespace step5::cuda::kernels {
namespace {

constexpr Index scores_in_tile = Index{64} << 20;

/// Some of the rows, and no more regions than the last of them is known to need.
Scoring some_rows(Scoring scoring, Index first, Index count) {
  const Index first_head = first * scoring.indexer.heads.count;
  scoring.queries.data = scoring.queries.row(first_head);
  scoring.head_weights += first_head;
  RowPositions& rows = scoring.rows;
  rows.count = count;
  if (rows.scattered != nullptr) {
    rows.scattered += first;
  } else {
    rows.first += first;
    scoring.regions = rows[count - 1] / scoring.indexer.region;
  }
  return scoring;
}

}  // namespace

void choose_regions(const Queue& queue, const Scoring& scoring, Alarm alarm, int* y) {
  const IndexerConfig& indexer = scoring.indexer;
  const Index rows = scoring.rows.count;
  const Index row_scores = indexer.heads.groups * std::max<Index>(scoring.regions, 1);
  const Index tile_rows = std::max<Index>(std::min(scores_in_tile / row_scores, rows), 1);
  const Scratch<float> scores = queue.scratch<float>(tile_rows * row_scores);
  for (Index first = 0; first < rows; first += tile_rows) {
    const Scoring tile = some_rows(scoring, first, std::min(tile_rows, rows - first));
    region_scores(queue, tile, alarm, scores.get());
    select_regions(queue, indexer, tile.rows, scores.get(), tile.regions,
                   y + first * indexer.heads.groups * (indexer.topk + 1));
  }
}

}  // namespace step5::cuda::kernels
