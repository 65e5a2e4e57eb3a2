// One warp's part of an NVFP4 product with one row: a strip of outputs, a stage of inputs at a
// time.
#pragma once

#include "ref_cpu/formats/nvfp4.hpp"
#include "ref_cuda/kernels/hopper.cuh"
#include "ref_cuda/kernels/products/products.hpp"
#include "ref_cuda/kernels/products/widen.cuh"

namespace step5::cuda::kernels {

static_assert(nvfp4_block == dot16_width);
constexpr int stage_steps = chunk_bytes;  // so that a row's scales are a chunk
constexpr int stage_inputs = stage_steps * dot16_width;
constexpr int code_chunks = stage_inputs / 2 / chunk_bytes;

/// With half of each A empty, twice as many schedulers have a strip.
constexpr int narrow_strip = a_rows / 2;

/// Its odd number of chunks spreads a strip's rows over the banks.
struct StagedRow {
  uint4 codes[code_chunks];
  uint4 scales;
};

/// Deeper rings only make the first stage and the row wait behind the others.
template <int Outputs>
constexpr int ring_stages = Outputs == narrow_strip ? 8 : 3;
template <int Outputs>
using RowRing = StagedRow[ring_stages<Outputs>][Outputs];

/// blockIdx.z is the input row, and blockIdx.y the use of that row.
struct RowJob {
  struct Target {
    const std::byte* codes;
    const std::byte* block_scales;
    const float* g;
    Bf16* y;
    int outputs;
    int first_strip;
  };

  Operand x;
  const int* ids;
  const int* slots;
  Index stride;
  Index block_scale_stride;
  int stages;
  int strips;                          ///< of all projections
  int first_strips[most_projections];  ///< together, since each line of a job is slow to arrive
  Target targets[most_projections];
};

#ifdef STEP5_HOPPER

/// A lane's share of fetching a strip. Rows past the outputs repeat the last.
template <int Outputs>
class RowFetcher {
 public:
  __device__ RowFetcher(const RowJob& job, const RowJob::Target& target, int slot, int first_output,
                        RowRing<Outputs>& ring)
      : ring_(ring) {
    const unsigned steps = job.stages * stage_steps;
    const auto first_step = [&](int row) {
      return least(row, target.outputs - 1 - first_output) * steps;
    };
    codes_ = target.codes + slot * job.stride + Index{first_output} * steps * step_bytes;
    scales_ = target.block_scales + slot * job.block_scale_stride + Index{first_output} * steps;
#pragma unroll
    for (int turn = 0; turn < turns; ++turn) {
      code_offsets_[turn] = first_step(row_in(turn)) * step_bytes + column() * chunk_bytes;
    }
    scale_offset_ = first_step(lane_id());
  }

  /// Makes a group of copies, which is empty unless `wanted`.
  __device__ void fetch(unsigned stage, int place, bool wanted) {
#pragma unroll
    for (int turn = 0; turn < turns; ++turn) {
      copy_if<2 * line_bytes>(wanted, ring_[place][row_in(turn)].codes[column()],
                              codes_ + (code_offsets_[turn] + stage * stage_steps * step_bytes));
    }
    copy_if<line_bytes>(wanted && lane_id() < Outputs, ring_[place][lane_id() % Outputs].scales,
                        scales_ + (scale_offset_ + stage * stage_steps));
    commit_copies();
  }

 private:
  static constexpr int step_bytes = dot16_width / 2;
  static constexpr int turn_rows = warp_size / code_chunks;
  static constexpr int turns = Outputs / turn_rows;

  __device__ static int row_in(int turn) { return turn * turn_rows + lane_id() / code_chunks; }
  __device__ static int column() { return lane_id() % code_chunks; }

  /// A branch would keep the compiler from moving the widening across it. Memory is faster when it
  /// is asked for more of a row at once, so L2 takes in the bytes `Around` each chunk.
  template <int Around>
  __device__ static void copy_if(bool wanted, uint4& to, const std::byte* from) {
    asm volatile(
        "{ .reg .pred wanted; setp.ne.u32 wanted, %2, 0; "
        "@wanted cp.async.cg.shared.global.L2::%3B [%0], [%1], 16; }" ::"r"(shared_address(&to)),
        "l"(from), "r"(unsigned{wanted}), "n"(Around)
        : "memory");
  }

  RowRing<Outputs>& ring_;
  const std::byte* codes_;
  const std::byte* scales_;
  unsigned code_offsets_[turns];
  unsigned scale_offset_;
};

/// A strip's chains, which run a few steps behind the widening. They begin with steps of zeros. A
/// lane has four neighbouring inputs of each step: the order within one dot16 changes no bit.
template <int Outputs>
class RowChains {
 public:
  static constexpr int halves = Outputs / narrow_strip;

  /// Calls `meanwhile` once the first loads are under way.
  template <class Meanwhile>
  __device__ void add(const StagedRow (&stage)[Outputs], const uint2* x, Meanwhile meanwhile) {
    const int quarter = lane_id() % 4;
    // Each of a row's four lanes converts the scales of four steps, and they pass them round.
    std::uint32_t own_factors[halves][2];
    std::uint32_t factors[halves];
#pragma unroll
    for (int step = 0; step < stage_steps; ++step) {
      if (step == lag) meanwhile();
      multiply(step % lag);
      Step& next = waiting_[step % lag];
      next.x = x[4 * step + quarter];
#pragma unroll
      for (int half = 0; half < halves; ++half) {
        const StagedRow& row = stage[Sums::a_row(2 * half)];
        if (step == 0) {
          const std::uint32_t codes = reinterpret_cast<const std::uint32_t*>(&row.scales)[quarter];
          for (const int pair : {0, 1}) own_factors[half][pair] = scale_factors(codes, pair);
        }
        if (step % 2 == 0) {
          factors[half] = __shfl_sync(all_lanes, own_factors[half][step / 2 % 2], step / 4, 4);
        }
        next.biased =
            bias_codes(reinterpret_cast<const std::uint16_t*>(row.codes)[4 * step + quarter]);
        scale_codes(next.biased, block_scale(factors[half], step % 2), next.weights, half);
      }
    }
  }

  __device__ const Sums& finish() {
#pragma unroll
    for (int i = 0; i < lag; ++i) multiply(i);
    return sums_;
  }

 private:
  static constexpr int lag = 4;

  struct Step {
    Fragment weights;
    uint2 biased;
    uint2 x;
  };

  __device__ void multiply(int i) {
    Fragment a = waiting_[i].weights;
    if constexpr (Outputs == narrow_strip) {
      // Anything will do for the rows that nobody reads. A later step's codes make the compiler
      // spread the widening between the steps, where a warp would otherwise wait.
      const uint2 later = waiting_[(i + lag / 2) % lag].biased;
      a.words[1] = later.x;
      a.words[3] = later.y;
    }
    TensorCores::mma(sums_, a, {waiting_[i].x.x, waiting_[i].x.y}, 0);
  }

  Sums sums_ = {};
  Step waiting_[lag] = {};
};

#endif

}  // namespace step5::cuda::kernels
