// The one primitive under every product: a warp does dot16 for 16 × 8 pairs of vectors. Kernels
// take it as a template argument, so each exists for the tensor cores and emulated.
//
// Lane 4g + t holds:
//   of A, 16 × 16   words 0 and 2: row g; words 1 and 3: row g + 8
//                   words 0 and 1: k = 2t, 2t + 1; words 2 and 3: k = 2t + 8, 2t + 9
//   of B, 8 × 16    row g, with k as in words 0 and 2 of A
//   of the sums     (A's row, B's row) = (g, 2t), (g, 2t + 1), (g + 8, 2t), (g + 8, 2t + 1)
#pragma once

#include "ref_cpu/formats/dot16.hpp"
#include "ref_cuda/kernels/launch.cuh"

namespace step5::cuda::kernels {

constexpr int a_rows = 16;
constexpr int b_rows = 8;

/// Four words of two BF16 values: one A, or two Bs.
struct Fragment {
  std::uint32_t words[4];
};

/// bf() of both as one word, in one instruction.
__device__ inline std::uint32_t round_pair(float low, float high) {
  std::uint32_t pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

struct Sums {
  float values[4];

  /// The rows of A and of B that this lane's values[i] belongs to.
  __device__ static int a_row(int i) { return lane_id() / 4 + i / 2 * 8; }
  __device__ static int b_row(int i) { return lane_id() % 4 * 2 + i % 2; }
};

struct TensorCores {
  /// Adds A times the first or the second B.
  __device__ static void mma(Sums& sums, const Fragment& a, const Fragment& b, int which) {
    float(&c)[4] = sums.values;
    asm volatile(
        "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 "
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
        : "r"(a.words[0]), "r"(a.words[1]), "r"(a.words[2]), "r"(a.words[3]),
          "r"(b.words[2 * which]), "r"(b.words[2 * which + 1]));
  }
};

struct Emulation {
  __device__ static void mma(Sums& sums, const Fragment& a, const Fragment& b, int which) {
    sums = step(sums, a, b.words[2 * which], b.words[2 * which + 1]);
  }

 private:
  /// Collects a row's 16 values from the four lanes that hold them.
  __device__ static void gather(std::uint32_t low, std::uint32_t high, int row, float* values) {
#pragma unroll
    for (int pair = 0; pair < 8; ++pair) {
      const std::uint32_t word = __shfl_sync(all_lanes, pair < 4 ? low : high, row * 4 + pair % 4);
      values[2 * pair] = decode_bf16(word & 0xFFFF);
      values[2 * pair + 1] = decode_bf16(word >> 16);
    }
  }

  // Out of line and rolled up: a kernel has hundreds of calls, and dot16 is long.
  __device__ __noinline__ static Sums step(Sums sums, Fragment a, std::uint32_t b_low,
                                           std::uint32_t b_high) {
#pragma unroll 1
    for (int i = 0; i < 4; ++i) {
      float a_values[dot16_width];
      float b_values[dot16_width];
      gather(i < 2 ? a.words[0] : a.words[1], i < 2 ? a.words[2] : a.words[3], lane_id() / 4,
             a_values);
      gather(b_low, b_high, Sums::b_row(i), b_values);
      const float(&c)[4] = sums.values;
      sums = {c[1], c[2], c[3], dot16(c[0], a_values, b_values)};  // four turns restore the order
    }
    return sums;
  }
};

/// Calls body(TensorCores{}) or body(Emulation{}).
template <class Body>
void with_mma(const Queue& queue, Body body) {
  queue.emulated ? body(Emulation{}) : body(TensorCores{});
}

}  // namespace step5::cuda::kernels
