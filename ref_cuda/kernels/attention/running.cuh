// A warp's way through its segments with mma.sync, on any card.
#pragma once

#include "ref_cuda/kernels/attention/segment.cuh"

namespace step5::cuda::kernels {

/// The tiles of output that fit in registers. A wider head is cut into slabs, a block for each.
constexpr int slab_tiles = 3;

template <int Queries>
struct Staging {
  using QueryTile = Tile<Queries * a_rows, tile_dims * sizeof(Bf16)>;
  struct Stage {
    SlotTile slots;     // keys or values
    QueryTile queries;  // comes with keys
  };
  Stage stages[Queries == 1 ? 2 : 3];
};

/// A lane's share of the running softmax of 16 heads, for one slab of dimensions.
struct Running : RunningTotals {
  DimSums weighted[slab_tiles] = {};

  /// Calls write(0 or 1 for the lane's head, dimension within the slab, sum).
  template <class Write>
  __device__ void for_each(Write write) const {
#pragma unroll
    for (int n = 0; n < slab_tiles * tile_dims / b_rows; ++n) {
      const Sums& sums = weighted[n * b_rows / tile_dims][n % (tile_dims / b_rows)];
#pragma unroll
      for (int i = 0; i < 4; ++i) write(i / 2, n * b_rows + Sums::b_row(i), sums.values[i]);
    }
  }
};

/// Continues every q·k through one tile of dimensions.
template <class Mma, class Stage>
__device__ void add_keys(SlotSums& dots, const Stage& stage) {
#pragma unroll
  for (int slice = 0; slice < tile_dims / 32; ++slice) {
    const Fragment q[2] = {stage.queries.load_a(warp_id() * a_rows, 2 * slice),
                           stage.queries.load_a(warp_id() * a_rows, 2 * slice + 1)};
#pragma unroll
    for (int b = 0; b < segment_size / b_rows; ++b) {
      const Fragment k = stage.slots.load_b(b * b_rows, slice);
      Mma::mma(dots[b], q[0], k, 0);
      Mma::mma(dots[b], q[1], k, 1);
    }
  }
}

/// Takes one segment's tiles from the pipeline: all of the keys', then the slab's of the values.
template <class Mma, bool Shared, class AnyPipeline>
__device__ void add_segment(Running& running, AnyPipeline& pipeline, SlotRange visible,
                            int key_tiles, int value_tiles, float scale) {
  const bool skipped = visible.none();  // the warp still copies for its neighbours
  SlotSums dots = {};
  for (int tile = 0; tile < key_tiles; ++tile) {
    const auto& stage = pipeline.take();
    if (!skipped) add_keys<Mma>(dots, stage);
  }
  const SegmentSoftmax softmax(dots, visible, scale);
  const Factors factors = skipped ? Factors{} : running.add(softmax);
#pragma unroll
  for (int tile = 0; tile < slab_tiles; ++tile) {
    if (tile >= value_tiles) break;
    const auto& stage = pipeline.take();
    if (skipped) continue;
    DimSums sums = {};
    // A tile that is not shared has zeros in the slots that are not visible.
    if (Shared && !visible.all()) {
      softmax.weigh<Mma, true>(stage.slots, visible, sums);
    } else {
      softmax.weigh<Mma, false>(stage.slots, visible, sums);
    }
    factors.merge(running.weighted[tile], sums);
  }
}

}  // namespace step5::cuda::kernels
