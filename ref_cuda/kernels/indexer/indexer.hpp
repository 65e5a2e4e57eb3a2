// The indexer: summaries of regions, their scores, and the choice among them.
#pragma once

#include "ref_cpu/checkpoint/config.hpp"
#include "ref_cuda/kernels/types.hpp"

namespace step5::cuda::kernels {

void summarize(const Queue& queue, const Bf16* keys, const Bf16* z, Index regions, Index region,
               Index width, Bf16* y);

struct Scoring {
  IndexerConfig indexer;
  RowPositions rows;
  Operand queries;  ///< a row for each head, not yet rounded to E4M3
  const float* head_weights;
  Operand summaries;
  Index regions;
};

/// A group's heads must share a tile.
constexpr Index most_indexer_heads_per_group = 64;

void region_scores(const Queue& queue, const Scoring& scoring, Alarm alarm, float* y);

void select_regions(const Queue& queue, IndexerConfig indexer, RowPositions rows,
                    const float* scores, Index regions, int* y);

/// Both steps, for as many rows at a time as a tile of scores holds.
void choose_regions(const Queue& queue, const Scoring& scoring, Alarm alarm, int* y);

}  // namespace step5::cuda::kernels
