// The way of a warpgroup's sums out of its registers, as BF16.
#pragma once

#include "ref_cuda/kernels/wgmma.cuh"

namespace step5::cuda::kernels {

#ifdef STEP5_HOPPER

/// Stores 16 × 16 sums times `g` as BF16, in four squares of 8 × 8: A's rows 0 to 7, then 8 to 15,
/// of `left` and then of `right`. A lane names one row of a square, or with `Transposed` a column.
template <bool Transposed>
__device__ void store_squares(uint4* to, const Sums& left, const Sums& right, float g) {
  const auto pair = [g](const Sums& sums, int i) {
    return round_pair(sums.values[i] * g, sums.values[i + 1] * g);
  };
  const Fragment f{pair(left, 0), pair(left, 2), pair(right, 0), pair(right, 2)};
  if constexpr (Transposed) {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(
                     shared_address(to)),
                 "r"(f.words[0]), "r"(f.words[1]), "r"(f.words[2]), "r"(f.words[3])
                 : "memory");
  } else {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(
                     shared_address(to)),
                 "r"(f.words[0]), "r"(f.words[1]), "r"(f.words[2]), "r"(f.words[3])
                 : "memory");
  }
}

#endif

}  // namespace step5::cuda::kernels
