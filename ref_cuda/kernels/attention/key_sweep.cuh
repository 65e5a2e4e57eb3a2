// One query's part in a sweep of the keys.
#pragma once

#include "ref_cuda/kernels/attention/history_ring.cuh"
#include "ref_cuda/kernels/attention/notes.cuh"

#ifdef STEP5_HOPPER

namespace step5::cuda::kernels {

using QueryHeads = Fragment[release_head_dim / dot16_width];

/// Rows past the group's heads repeat its last.
__device__ inline void load_queries(const Attention& a, Index first_head, int group_heads,
                                    QueryHeads& q) {
#pragma unroll
  for (int head = 0; head < 2; ++head) {
    const auto* pairs = reinterpret_cast<const std::uint32_t*>(
        a.queries.row(first_head + least(Sums::a_row(2 * head), group_heads - 1)));
#pragma unroll
    for (int chunk = 0; chunk < head_chunks; ++chunk) {
      q[chunk / 2].words[chunk % 2 * 2 + head] = pairs[chunk * 4 + lane_id() % 4];
    }
  }
}

template <class AnySweep>
__device__ void multiply_keys(AnySweep& sweep, const KeyRegion* history, const QueryHeads& q,
                              int step, Sums& first, Sums& second) {
  const unsigned addresses[2] = {sweep.address(step, 0) + lane_id() * chunk_bytes,
                                 sweep.address(step, 1) + lane_id() * chunk_bytes};
  if (sweep.enter(step)) [[likely]] {
    first = second = {};
#pragma unroll
    for (int slice = 0; slice < head_chunks / 4; ++slice) {
      const int offset = slice * warp_size * chunk_bytes;
      const Fragment k[2] = {load_fragment(addresses[0] + offset),
                             load_fragment(addresses[1] + offset)};
#pragma unroll
      for (int which = 0; which < 2; ++which) {
        TensorCores::mma(first, q[2 * slice + which], k[0], which);
        TensorCores::mma(second, q[2 * slice + which], k[1], which);
      }
    }
    return;
  }
  const SlotRange visible{0, sweep.slots_from(step)};
  Sums dots[2] = {};
#pragma unroll 1  // more code here would crowd the usual way out of the instruction cache
  for (int which = 0; which < 2 && !visible.none(); ++which) {
    const KeyRegion& keys = history[sweep.region(step, which)];
    dots[0] = dots[1];
    dots[1] = {};
#pragma unroll
    for (int chunk = 0; chunk < head_chunks; chunk += 2) {
      TensorCores::mma(dots[1], q[chunk / 2], {lane_word(keys[chunk]), lane_word(keys[chunk + 1])},
                       0);
    }
  }
  mask_dots(dots, visible);
  first = dots[0];
  second = dots[1];
}

/// Writes a query's notes. A warp that stopped for a whole segment's exps would hold up the ring
/// for all, so each step does an eighth of those of the segment before. The loop takes half a
/// segment, as a whole one would not fit in the instruction cache.
template <class AnySweep>
__device__ void note_keys(AnySweep& sweep, const KeyRegion* history, const QueryHeads& q,
                          float scale, RunningTotals& running, Note* notes) {
  constexpr int half_steps = segment_steps / 2;

  const int segments = SlotRange{0, sweep.slots()}.end_segment();
  const auto write = [](Note& note, const auto& chunk) {
    __stcs(&note[lane_id()], same_bits<uint4>(chunk));
  };
  Sums dots[2 * half_steps] = {};    // of the last half
  Sums scores[2 * half_steps] = {};  // of the half before that
  SegmentTotals earlier;
  float largest[2];
#pragma unroll 1
  for (int half = 0; segments > 0 && half < 2 * (segments + 1); ++half) {
    const int segment = half / 2;
    const int first_step = half % 2 * half_steps;
    // What the first segment writes is written over by the second.
    Note* written = notes + max(segment - 1, 0) * segment_notes + first_step;
    if (first_step == 0) {
      sweep.begin(segment);
      largest[0] = largest[1] = -infinity();
    } else {
      sweep.look_up(segment + 1);
    }
#pragma unroll
    for (int i = 0; i < half_steps; ++i) {
      sweep.approach(sweep.span(first_step + i));
      write(written[i], earlier.add(scores[2 * i], scores[2 * i + 1]));
      for (const int n : {2 * i, 2 * i + 1}) scores[n] = scores_of(dots[n], scale);
      multiply_keys(sweep, history, q, first_step + i, dots[2 * i], dots[2 * i + 1]);
    }

#pragma unroll
    for (int n = 0; n < 4 * 2 * half_steps; ++n) {
      largest[n % 4 / 2] = higher(largest[n % 4 / 2], dots[n / 4].values[n % 4]);
    }
    if (first_step == 0) continue;
    if (segment > 0) {
      earlier.finish();
      write(written[half_steps], running.add(earlier));
    }
    earlier = {{fold_head(largest[0], higher) * scale, fold_head(largest[1], higher) * scale}};
  }
  write(notes[segments * segment_notes], running);
}

}  // namespace step5::cuda::kernels

#endif
