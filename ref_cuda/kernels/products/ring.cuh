// How the warps of the many-row kernels hand work to each other, and their results to memory.
#pragma once

#include "ref_cuda/kernels/wgmma.cuh"

#ifdef STEP5_HOPPER

namespace step5::cuda::kernels {

/// The barriers of `Size` buffers that some threads fill, and others use and free, in turn.
template <int Size>
class Ring {
 public:
  /// One thread's way round the ring.
  struct Turn {
    int index = 0;
    int parity = 0;

    __device__ void advance() {
      if (++index < Size) return;
      index = 0;
      parity ^= 1;
    }
  };

  __device__ void init(int fillers, int users) {
    for (Barrier& barrier : filled_) barrier.init(fillers);
    for (Barrier& barrier : freed_) barrier.init(users);
  }

  __device__ Barrier& filled(Turn turn) { return filled_[turn.index]; }
  __device__ Barrier& freed(Turn turn) { return freed_[turn.index]; }

  __device__ void await_filled(Turn turn) { filled(turn).wait(turn.parity); }
  /// Returns at once in the first round.
  __device__ void await_freed(Turn turn) { freed(turn).wait(turn.parity ^ 1); }

  /// One arrival for the whole warp.
  __device__ void free(Turn turn) {
    __syncwarp();
    if (lane_id() == 0) freed(turn).arrive();
  }

 private:
  Barrier filled_[Size];
  Barrier freed_[Size];
};

/// bf() of both.
__device__ inline std::uint32_t round_pair(float first, float second) {
  std::uint32_t pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
  return pair;
}

/// Stores 16 × 16 sums times `g` as BF16, in four squares of 8 × 8: A's rows 0 to 7, then 8 to 15,
/// of `left` and then of `right`. Each lane names one row of a square, or with `Transposed` a
/// column.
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

}  // namespace step5::cuda::kernels

#endif
