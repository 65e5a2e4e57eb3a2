// One warp's part of a product with few rows: a strip of outputs, advanced a stretch of inputs at a
// time. Weights are the As and tokens the Bs.
#pragma once

#include "ref_cpu/formats/nvfp4.hpp"
#include "ref_cuda/kernels/hopper.cuh"
#include "ref_cuda/kernels/products/products.hpp"
#include "ref_cuda/kernels/products/widen.cuh"

namespace step5::cuda::kernels {

/// A stretch is a whole number of slabs of every operand.
struct StretchShape {
  int inputs;
  int weight_slabs;
  int scale_bytes;  ///< in a row

  __host__ __device__ constexpr int x_slabs() const { return inputs * 2 / box_row_bytes; }
  __host__ __device__ constexpr int weight_bytes() const { return weight_slabs * box_row_bytes; }
};

__host__ __device__ constexpr StretchShape stretch_of(WeightFormat format) {
  if (format == WeightFormat::nvfp4) return {nvfp4_block * chunk_bytes, 1, chunk_bytes};
  return {fp8_block, format == WeightFormat::bf16 ? 2 : 1, 0};
}

/// Where the chunk at `offset` of some slabs has landed.
__device__ inline unsigned permuted(unsigned offset) {
  return offset ^ (offset / box_row_bytes % 8 * chunk_bytes);
}

/// A stretch in shared memory.
struct Stretch {
  const std::byte* weights;       ///< from the strip's first output on
  const std::byte* block_scales;  ///< likewise
  int outputs;                    ///< in a slab
  unsigned x;                     ///< a shared address
  int tokens;                     ///< in a slab
  float scale;                    ///< FP8 only: the weights' times the input's
};

/// With 8 outputs, half of each A is empty. That pays where widening is the limit and there are too
/// few outputs to occupy every scheduler.
template <WeightFormat Format, int Outputs, int Tokens>
class Strip {
  static constexpr int halves = Outputs / 8;
  static constexpr int bs = Tokens / b_rows;
  static constexpr int slices = stretch_of(Format).inputs / (2 * dot16_width);
  static_assert(Outputs == a_rows || Format == WeightFormat::nvfp4);
  using WeightTile = Tile<Outputs, box_row_bytes>;

 public:
  static constexpr WeightFormat format = Format;
  static constexpr int outputs = Outputs;

  __device__ void add(const Stretch& stretch) {
    if constexpr (format == WeightFormat::bf16) add_bf16(stretch);
    if constexpr (format == WeightFormat::e4m3) add_e4m3(stretch);
    if constexpr (format == WeightFormat::nvfp4) add_nvfp4(stretch);
  }

  /// Calls take(token, output, sum) for each of this lane's sums.
  template <class Take>
  __device__ void for_each_sum(Take take) const {
#pragma unroll
    for (int b = 0; b < bs; ++b) {
#pragma unroll
      for (int i = 0; i < 2 * halves; ++i) {
        take(b * b_rows + Sums::b_row(i), Sums::a_row(i), sums_[b].values[i]);
      }
    }
  }

 private:
  __device__ static const WeightTile& weights(const Stretch& stretch, int slab = 0) {
    return *reinterpret_cast<const WeightTile*>(stretch.weights +
                                                slab * stretch.outputs * box_row_bytes);
  }

  /// The Bs of a slice's two steps. The last token stands in for those that are missing.
  __device__ static Fragment load_x(const Stretch& stretch, int b, int slice) {
    const int token = least(b * b_rows + lane_id() % 8, stretch.tokens - 1);
    const unsigned row = stretch.x + (slice / 2 * stretch.tokens + token) * box_row_bytes;
    return load_fragment(permuted(row + lane_id() / 8 * chunk_bytes) ^ slice % 2 * 4 * chunk_bytes);
  }

  __device__ void add_bf16(const Stretch& stretch) {
    // Nothing but the chain should stand between two steps, so all loads come first.
    Fragment as[2 * slices];
    Fragment x[slices][bs];
#pragma unroll
    for (int step = 0; step < 2 * slices; ++step) {
      as[step] = weights(stretch, step / 4).load_a(0, step % 4);
      for (int b = 0; b < bs && step % 2 == 0; ++b) x[step / 2][b] = load_x(stretch, b, step / 2);
    }
#pragma unroll
    for (int step = 0; step < 2 * slices; ++step) {
      for (int b = 0; b < bs; ++b) TensorCores::mma(sums_[b], as[step], x[step / 2][b], step % 2);
    }
  }

  __device__ void add_e4m3(const Stretch& stretch) {
    static_assert(bs == 1);
    Sums fresh = {};
#pragma unroll
    for (int slice = 0; slice < slices; ++slice) {
      const Fragment codes = weights(stretch).load_a(0, slice);
      const Fragment x = load_x(stretch, 0, slice);
      for (int half = 0; half < 2; ++half) TensorCores::mma(fresh, widen(codes, half), x, half);
    }
    for (int i = 0; i < 4; ++i)
      sums_[0].values[i] = fmaf(fresh.values[i], stretch.scale, sums_[0].values[i]);
  }

  __device__ void add_nvfp4(const Stretch& stretch) {
    // The four lanes of a row widen four of its scales each, in pairs, and pass them round.
    std::uint32_t scales[halves][2];
#pragma unroll
    for (int half = 0; half < halves; ++half) {
      const std::uint32_t codes = reinterpret_cast<const std::uint32_t*>(
          stretch.block_scales)[half * warp_size + lane_id()];
      scales[half][0] = widen_odd_bytes(__byte_perm(codes, 0, 0x1100));
      scales[half][1] = widen_odd_bytes(__byte_perm(codes, 0, 0x3322));
    }
    // A lane takes bytes t and t + 4 of a step, and pairs their low codes and their high codes.
    const unsigned own_bytes = 0x0400 + 0x0101 * (lane_id() % 4);
#pragma unroll
    for (int slice = 0; slice < slices; ++slice) {
      Fragment as[2] = {};
#pragma unroll
      for (int half = 0; half < halves; ++half) {
        const uint4 codes = *weights(stretch).chunk(Sums::a_row(2 * half), slice);
        const std::uint32_t pair = __shfl_sync(all_lanes, scales[half][slice % 2], slice / 2, 4);
        const std::uint32_t bytes[] = {__byte_perm(codes.x, codes.y, own_bytes),
                                       __byte_perm(codes.z, codes.w, own_bytes)};
        for (int step = 0; step < 2; ++step) {
          as[step].words[half] = widen_nibbles<0>(bytes[step], twice(pair, step));
          as[step].words[half + 2] = widen_nibbles<1>(bytes[step], twice(pair, step));
        }
      }
#pragma unroll
      for (int b = 0; b < bs; ++b) {
        const Fragment x = load_x(stretch, b, slice);
        for (int step = 0; step < 2; ++step) {
          const std::uint32_t low = x.words[2 * step];
          const std::uint32_t high = x.words[2 * step + 1];
          TensorCores::mma(sums_[b], as[step],
                           {__byte_perm(low, high, 0x5410), __byte_perm(low, high, 0x7632)}, 0);
        }
      }
    }
  }

  Sums sums_[bs] = {};
};

}  // namespace step5::cuda::kernels
