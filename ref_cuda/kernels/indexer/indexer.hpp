// The indexer: summaries of regions, their scores, and the choice among them.
#pragma once

#include "ref_cpu/checkpoint/config.hpp"
#include "ref_cuda/kernels/types.hpp"

namespace step5::cuda::kernels {

void summarize(const Queue& queue, const Bf16* keys, const Bf16* z, Index regions, Index region,
               Index width, Bf16* y);

/// Each group of each query has a list of scores, one for each region.
struct Ranking {
  IndexerConfig indexer;
  RowPositions rows;
  Index regions;

  STEP5_HOST_DEVICE Index lists() const { return rows.count * indexer.heads.groups; }

  // In 32 bits, which the device divides much faster.
  STEP5_HOST_DEVICE unsigned position(unsigned list) const {
    return static_cast<unsigned>(rows[list / static_cast<unsigned>(indexer.heads.groups)]);
  }
  /// The regions before it are the list's candidates.
  STEP5_HOST_DEVICE int own_region(unsigned list) const {
    return static_cast<int>(position(list) / static_cast<unsigned>(indexer.region));
  }
};

struct Scoring : Ranking {
  Operand queries;  ///< a row for each head, not yet rounded to E4M3
  const float* head_weights;
  Operand summaries;
};

/// A group's heads must share a tile.
constexpr Index most_indexer_heads_per_group = 64;

void region_scores(const Queue& queue, const Scoring& scoring, Alarm alarm, float* y);

void select_regions(const Queue& queue, const Ranking& ranking, const float* scores, int* y);

/// Both steps, for as many rows at a time as `tile_bytes` of scores allow, and at least one.
void choose_regions(const Queue& queue, const Scoring& scoring, Alarm alarm, int* y,
                    Index tile_bytes);
constexpr Index score_tile_bytes = Index{256} << 20;

/// What such a tile takes for `rows` queries of a sequence of `tokens`.
Index score_scratch_bytes(const IndexerConfig& indexer, Index rows, Index tokens);

}  // namespace step5::cuda::kernels
