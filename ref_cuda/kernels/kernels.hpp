// The kernels that have no folder, as host functions that queue them. Arrays are dense and
// row-major. ref_cpu/scalar defines what each computes.
#pragma once

#include <span>

#include "fixtures/draw.hpp"
#include "ref_cpu/checkpoint/config.hpp"
#include "ref_cpu/formats/dtype.hpp"
#include "ref_cpu/scalar/formulas.hpp"
#include "ref_cuda/kernels/types.hpp"

namespace step5::cuda::kernels {

// elementwise.cu

/// Draws a synthetic tensor, rounds it to `rounded_to` and stores it as `stored_as`.
void draw(const Queue& queue, Distribution values, DType rounded_to, DType stored_as, Index count,
          void* y, Index first = 0);
/// Whole chunks, from and to the device or pinned memory. Unlike a copy by the driver, it lets the
/// next kernel start early.
void copy_chunks(const Queue& queue, const std::byte* from, Index bytes, std::byte* to);
/// Reads memory for no other purpose than to put it in the cache, in place of what was there.
void read_through(const Queue& queue, std::byte* data, Index bytes);
void embed(const Queue& queue, Operand table, const int* tokens, Index rows, Index width, Bf16* y);
void scale(const Queue& queue, const Bf16* x, float factor, Index count, float* y);
void round_to_fp8(const Queue& queue, const Bf16* x, Index count, Bf16* y);
void swiglu(const Queue& queue, const Bf16* gate, const Bf16* up, float limit, Index count,
            Bf16* y);
void gate_heads(const Queue& queue, const Bf16* x, const Bf16* gates, Index heads, Index dim,
                Bf16* y);

// residual.cu

struct RoutedOutputs {
  const Bf16* outputs;  ///< [rows, slots, width]
  const float* weights;
  int slots;
};

/// residual + (routed sum + update). Without `update` it is the residual, and without `residual`
/// the routed sum.
struct RowSum {
  Floats residual;
  Floats update;
  RoutedOutputs routed;
};

struct RowNorm {
  const float* weight;  ///< null for no norm
  float eps;
  bool round_input;  ///< to BF16
};

/// Writes the sum to `total`, and its norm, or else the sum rounded, to `y`. Either may be null.
void sum_rows(const Queue& queue, const RowSum& sum, Index rows, Index width, float* total,
              RowNorm norm, Bf16* y);

// rope.cu

void rotations(const Queue& queue, const float* frequencies, Index pairs, RowPositions rows,
               Rotation* y);

struct HeadNorm {
  const float* weight;
  const float* bias;  ///< a LayerNorm's; null for an RMS norm
  float eps;
  int width;
  int heads;
  int pairs;
  const Rotation* rotations;  ///< [rows, pairs]
  const Bf16* x;
  Bf16* y;
};

/// As many as a layer has.
constexpr int most_head_norms = 4;

void norm_rope(const Queue& queue, std::span<const HeadNorm> norms, Index rows);

// tower.cu

/// `width` columns of each row, from `first` on and rounded, to rows that are `y_pitch` apart.
void copy_columns(const Queue& queue, Floats x, Index rows, Index x_pitch, Index first, Index width,
                  Bf16* y, Index y_pitch);
void scale_columns(const Queue& queue, const Bf16* x, const float* gamma, Index rows, Index width,
                   Bf16* y);
void add_narrowly(const Queue& queue, const Bf16* a, const Bf16* b, Index count, Bf16* y);
void quick_gelu(const Queue& queue, const Bf16* x, Index count, Bf16* y);
void add_positions(const Queue& queue, const Bf16* x, RowPositions rows, Index width, Index grid,
                   const float* table, Index table_grid, Bf16* y);
/// `table` is grid_rotations() for heads of `dim`.
void rotate_on_grid(const Queue& queue, const Bf16* x, RowPositions rows, Index width, Index grid,
                    const Rotation* table, Index dim, Bf16* y);
/// `sources` is [windows, cells]: rows of x, or −1 for zeros.
void gather_windows(const Queue& queue, const Bf16* x, const int* sources, Index windows,
                    Index channels, Bf16* y);

// routing.cu

struct Router {
  const float* logits;
  const float* bias;
  Index experts;
  Index slots;
  float scale;
};

void top_experts(const Queue& queue, Router router, RowPositions rows, Alarm alarm, int* ids,
                 float* weights);
void router_weights(const Queue& queue, Router router, const int* ids, Index rows, float* y);

// dot16.cu

void dot16_steps(const Queue& queue, const float* acc, const Bf16* a, const Bf16* b, Index count,
                 float* y);
/// Whether this build has code that the device can run.
cudaError_t find_device_code();
/// Whether that code was compiled for sm_90a.
bool has_hopper_code();

}  // namespace step5::cuda::kernels
