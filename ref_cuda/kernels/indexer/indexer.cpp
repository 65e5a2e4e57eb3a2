// Picks the kernels for a shape, and tiles a long pass so that its scores never exist all at once.
#include <algorithm>

#include "ref_cuda/kernels/indexer/paths.hpp"

namespace step5::cuda::kernels {
namespace {

void score_lists(const Queue& queue, const Scoring& scoring, Alarm alarm, Lists<float> y) {
  if (scoring.lists() == 0 || scoring.regions == 0) return;
  const bool fits = hopper_scores_fit(queue, scoring.indexer.heads);
  (fits ? hopper_scores : general_scores)(queue, scoring, alarm, y);
}

void select_lists(const Queue& queue, const Selection& selection, int* y) {
  const bool fits = register_selection_fits(selection);
  (fits ? register_selection : general_selection)(queue, selection, y);
}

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

void region_scores(const Queue& queue, const Scoring& scoring, Alarm alarm, float* y) {
  score_lists(queue, scoring, alarm, {y, scoring.regions});
}

void select_regions(const Queue& queue, const Ranking& ranking, const float* scores, int* y) {
  select_lists(queue, {ranking, {scores, ranking.regions}}, y);
}

void choose_regions(const Queue& queue, const Scoring& scoring, Alarm alarm, int* y,
                    Index tile_bytes) {
  constexpr Index line_scores = 32;  // each list starts a cache line
  const Index pitch = round_up(std::max<Index>(scoring.regions, 1), line_scores);
  const Index groups = scoring.indexer.heads.groups;
  const Index rows = scoring.rows.count;
  const Index fitting = tile_bytes / (groups * pitch * Index{sizeof(float)});
  const Index tile_rows = std::max<Index>(std::min(fitting, rows), 1);
  const Scratch<float> scores = queue.scratch<float>(tile_rows * groups * pitch);
  for (Index first = 0; first < rows; first += tile_rows) {
    const Scoring tile = some_rows(scoring, first, std::min(tile_rows, rows - first));
    score_lists(queue, tile, alarm, {scores.get(), pitch});
    select_lists(queue, {tile, {scores.get(), pitch}},
                 y + first * groups * (scoring.indexer.topk + 1));
  }
}

Index score_scratch_bytes(const IndexerConfig& indexer, Index rows, Index tokens) {
  const Index regions = indexer.region > 0 ? tokens / indexer.region : 0;
  return std::min(score_tile_bytes, rows * indexer.heads.groups * regions * Index{sizeof(float)});
}

}  // namespace step5::cuda::kernels
