// One warp's part of a product with few rows, for each format of weights. Weights are the As and
// tokens the Bs. add() takes the chains through `count` stretches in the stage at an offset.
//
// Where four warps work as one, rows past the tile or the tokens give sums that nobody reads.
#pragma once

#include "ref_cuda/kernels/products/strip_job.cuh"
#include "ref_cuda/kernels/products/widen.cuh"
#include "ref_cuda/kernels/wgmma.cuh"

#ifdef STEP5_HOPPER

namespace step5::cuda::kernels {

template <class Element = std::byte>
__device__ Element* shared_at(int offset) {
  return reinterpret_cast<Element*>(&shared_memory<std::byte>() + offset);
}

/// A step of wgmma follows the last sooner than one of mma.sync does, so that a few dozen chains
/// keep up with memory. Letting the tensor cores run dry after each stage would take as long again,
/// so add() returns while they are at its last stretch, and finish() waits.
template <int Tokens>
class Bf16Strip {
 public:
  static constexpr WeightFormat format = WeightFormat::bf16;
  static constexpr int outputs = a_rows;
  Sums sums[Tokens / b_rows] = {};

  __device__ explicit Bf16Strip(const StripJob& job)
      : job_(job),
        weights_(&hold_address(*shared_at(warpgroup_id() * warpgroup_rows * box_row_bytes))),
        x_(&hold_address(*shared_at(job.layout.x))) {}

  __device__ void add(int stage, int count) {
    SharedRows weights = weights_.after(stage);
    SharedRows x = x_.after(stage);
#pragma unroll 1
    do {
      begin_products(sums);
#pragma unroll
      for (int slab = 0; slab < stretch_of(format).weight_slabs; ++slab) {
#pragma unroll
        for (int step = 0; step < box_steps; ++step) wgmma(sums, weights.step(step), x.step(step));
        weights = weights.after(job_.tile_outputs * box_row_bytes);
        x = x.after(job_.tokens * box_row_bytes);
      }
      commit_products();
    } while (--count > 0);
    await_products<1>();
  }

  __device__ void finish() { await_products<0>(sums); }

 private:
  const StripJob& job_;
  SharedRows weights_;
  SharedRows x_;
};

/// One token, which the block has quantised.
class Fp8Strip {
 public:
  static constexpr WeightFormat format = WeightFormat::e4m3;
  static constexpr int outputs = a_rows;
  Sums sums[1] = {};
  float weight_scale = 0;  ///< of the stretch with this lane's number

  __device__ explicit Fp8Strip(const StripJob& job) : job_(job) {}

  /// Every warp with a strip takes part. Eight lanes share a scale.
  __device__ static void quantize_input(const StripJob& job, int row) {
    struct alignas(chunk_bytes) Step {
      Bf16 values[dot16_width];
    };
    const int steps = job.stretches * stretch_steps;
    const int threads = job.strips * warp_size;
    for (int step = threadIdx.x; step - lane_id() < steps; step += threads) {
      const Step x = reinterpret_cast<const Step*>(job.input.row(row))[least(step, steps - 1)];
      float largest = 0.0F;
#pragma unroll
      for (const float value : x.values) largest = maximum(largest, fabsf(value));
      for (int half = stretch_steps / 2; half > 0; half /= 2) {
        largest = maximum(largest, __shfl_xor_sync(all_lanes, largest, half));
      }
      if (step >= steps) break;
      const float scale = activation_scale(largest);
      if (step % stretch_steps == 0)
        shared_at<float>(job.layout.input_scales)[step / stretch_steps] = scale;
      const auto four = [&, factor = 1.0F / scale](int k) {
        const Bf16* values = x.values + k;
        return encode_e4m3_pair(values[0] * factor, values[1] * factor) |
               encode_e4m3_pair(values[2] * factor, values[3] * factor) << 16;
      };
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const auto [words] = Fragment(widen_to_fp16(four(8 * i), four(8 * i + 4)));
        shared_at<uint4>(job.layout.quantized)[2 * step + i] = {words[0], words[2], words[1],
                                                                words[3]};
      }
    }
    __syncwarp();
    asm volatile("bar.sync 1, %0;" ::"r"(threads) : "memory");
  }

  __device__ void add(int stage, int count) {
    const auto* weights = shared_at<Tile<a_rows, box_row_bytes>>(stage) + warp_id();
#pragma unroll 1
    do {
      const uint2* x =
          shared_at<uint2>(job_.layout.quantized) + done_ * stretch_steps * 4 + lane_id() % 4;
      const float scale = shared_at<float>(job_.layout.input_scales)[done_] *
                          __shfl_sync(all_lanes, weight_scale, done_);
      Sums fresh = {};
#pragma unroll
      for (int slice = 0; slice < stretch_steps / 2; ++slice) {
        const Fragment codes = weights->load_a(0, slice);
        multiply(fresh, widen_to_fp16(codes.words[0], codes.words[1]), x[8 * slice]);
        multiply(fresh, widen_to_fp16(codes.words[2], codes.words[3]), x[8 * slice + 4]);
      }
      for (const int i : {0, 2})
        sums[0].values[i] = fmaf(fresh.values[i], scale, sums[0].values[i]);
      ++done_;
      weights += job_.strips;
    } while (--count > 0);
  }

 private:
  static constexpr int stretch_steps = fp8_block / dot16_width;

  /// One step, of which a lane has four neighbouring inputs.
  __device__ static void multiply(Sums& sums, const Fp16Fragment& a, uint2 b) {
    float(&c)[4] = sums.values;
    asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 "
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
        : "r"(a.words[0]), "r"(a.words[1]), "r"(a.words[2]), "r"(a.words[3]), "r"(b.x), "r"(b.y));
  }

  const StripJob& job_;
  int done_ = 0;  // stretches
};

/// With 8 outputs half of each A is empty, which pays when there are too few outputs to keep every
/// scheduler widening.
template <int Outputs, int Tokens>
class Nvfp4Strip {
 public:
  static constexpr WeightFormat format = WeightFormat::nvfp4;
  static constexpr int outputs = Outputs;
  Sums sums[Tokens / b_rows] = {};

  __device__ explicit Nvfp4Strip(const StripJob& job) : job_(job), x_(shared_at(job.layout.x)) {}

  __device__ void add(int stage, int count) {
    const auto* weights = shared_at<WeightTile>(stage) + warp_id();
    const auto* scales = shared_at<ScaleWords>(stage + job_.layout.block_scales) + warp_id();
    SharedRows x = x_.after(stage);
#pragma unroll 1
    do {
      add_stretch(*weights, *scales, x);
      weights += job_.strips;
      scales += job_.strips;
    } while (--count > 0);
    await_products<0>(sums);
  }

 private:
  static constexpr int halves = Outputs / 8;
  using WeightTile = Tile<Outputs, box_row_bytes>;
  using ScaleWords = std::uint32_t[halves][warp_size];

  /// Widens the weights for one slab of x while the tensor cores have those for the last.
  __device__ void add_stretch(const WeightTile& weights, const ScaleWords& scale_words,
                              SharedRows& x) {
    constexpr int slabs = stretch_of(format).x_slabs();
    // Each of a row's four lanes widens the scales for one slab, and they pass them round.
    std::uint32_t scales[halves][2];
    uint4 codes[halves][2 * slabs];
#pragma unroll
    for (int half = 0; half < halves; ++half) {
      for (int pair = 0; pair < 2; ++pair)
        scales[half][pair] = scale_factors(scale_words[half][lane_id()], pair);
      for (int i = 0; i < 2; ++i) codes[half][i] = *weights.chunk(Sums::a_row(2 * half), i);
    }
#pragma unroll
    for (int slab = 0; slab < slabs; ++slab) {
      Fragment(&as)[box_steps] = as_[slab % 2];
#pragma unroll
      for (int i = 0; i < 2 * halves; ++i) {
        const int half = i / 2;
        const int pair = i % 2;
        const uint4 both = codes[half][2 * slab + pair];
        if (slab + 1 < slabs)
          codes[half][2 * slab + pair + 2] =
              *weights.chunk(Sums::a_row(2 * half), 2 * slab + pair + 2);
        const std::uint32_t two = __shfl_sync(all_lanes, scales[half][pair], slab, 4);
        widen_codes({both.x, both.y}, block_scale(two, 0), as[2 * pair], half);
        widen_codes({both.z, both.w}, block_scale(two, 1), as[2 * pair + 1], half);
      }
      begin_products(sums, as);
#pragma unroll
      for (int step = 0; step < box_steps; ++step) wgmma(sums, as[step], x.step(step));
      commit_products();
      await_products<1>(as_[1 - slab % 2]);
      x = x.after(job_.tokens * box_row_bytes);
    }
  }

  const StripJob& job_;
  SharedRows x_;
  Fragment as_[2][box_steps] = {};
};

}  // namespace step5::cuda::kernels

#endif
