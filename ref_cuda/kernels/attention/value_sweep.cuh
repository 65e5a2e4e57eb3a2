// One query's part in a sweep of the values, for half of each head.
#pragma once

#include "ref_cuda/kernels/attention/history_ring.cuh"

#ifdef STEP5_HOPPER

namespace step5::cuda::kernels {

template <class AnySweep>
__device__ void weigh_values(AnySweep& sweep, const ValueRegion* history, const Fragment& weights,
                             int step, Sums (&sums)[half_chunks]) {
  const int square = lane_id() / release_region;
  const unsigned address = sweep.address(step, square % 2) +
                           (square / 2 * release_region + lane_id() % release_region) * chunk_bytes;
  if (sweep.enter(step)) [[likely]] {
    const unsigned next = sweep.span(step + 1);
#pragma unroll
    for (int chunk = 0; chunk < half_chunks; chunk += 2) {
      const Fragment v = load_transposed_fragment(address + chunk * release_region * chunk_bytes);
      if (chunk + 2 == half_chunks) sweep.approach(next);
      TensorCores::mma(sums[chunk], weights, v, 0);
      TensorCores::mma(sums[chunk + 1], weights, v, 1);
    }
    return;
  }
  const int visible = sweep.slots_from(step);
  if (visible <= 0) return;
  const unsigned regions[2] = {sweep.region(step, 0), sweep.region(step, 1)};
  // Tokens after the query are cleared, as 0 × NaN is NaN.
  const auto word = [&](const uint4(&chunks)[release_region], int first_slot) {
    std::uint32_t pair = first_slot + lane_id() / 4 < visible ? lane_word(chunks) : 0;
    asm("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
    return pair;
  };
#pragma unroll
  for (int chunk = 0; chunk < half_chunks; ++chunk) {
    const Fragment v = {word(history[regions[0]][chunk], 0),
                        word(history[regions[1]][chunk], release_region)};
    TensorCores::mma(sums[chunk], weights, v, 0);
  }
}

}  // namespace step5::cuda::kernels

#endif
