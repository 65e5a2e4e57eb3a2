// The kernels, as host functions that queue them. Arrays are dense and row-major. ref_cpu/scalar
// defines what each computes.
#pragma once

#include "fixtures/draw.hpp"
#include "ref_cpu/checkpoint/config.hpp"
#include "ref_cpu/formats/dtype.hpp"
#include "ref_cpu/scalar/formulas.hpp"
#include "ref_cuda/kernels/types.hpp"

namespace step5::cuda::kernels {

// elementwise.cu

/// Draws a synthetic tensor, rounds it to `rounded_to` and stores it as `stored_as`.
void draw(const Queue& queue, Distribution values, DType rounded_to, DType stored_as, Index count,
          void* y);
void embed(const Queue& queue, Operand table, const int* tokens, Index rows, Index width, Bf16* y);
void add(const Queue& queue, Floats a, Floats b, Index count, float* y);
void scale(const Queue& queue, const Bf16* x, float factor, Index count, float* y);
void round_to_fp8(const Queue& queue, const Bf16* x, Index count, Bf16* y);
void swiglu(const Queue& queue, const Bf16* gate, const Bf16* up, float limit, Index count,
            Bf16* y);
void gate_heads(const Queue& queue, const Bf16* x, const Bf16* gates, Index heads, Index dim,
                Bf16* y);

// norms.cu

struct Norm {
  const float* weight;
  const float* bias;  ///< a LayerNorm's; null for an RMS norm
  Index width;
  float eps;
};

/// With `round_input`, x is rounded to BF16 first.
void rms_norm(const Queue& queue, Norm norm, Floats x, bool round_input, Index rows, Bf16* y);
/// `rotations` is [rows, pairs].
void norm_rope(const Queue& queue, Norm norm, const Rotation* rotations, Index pairs, const Bf16* x,
               Index rows, Index heads, Bf16* y);

// product.cu

/// y[row] = weights · x[row]
struct Product {
  Operand weights;
  Operand x;
  Index rows;
  Index inputs;
  Index outputs;
  const float* global_scales = nullptr;  ///< NVFP4's g for each matrix, applied before rounding
};

void linear(const Queue& queue, const Product& product, Bf16* y);
void router_logits(const Queue& queue, const Product& product, float* y);

/// Uses of one expert that share a tile: `count` entries of the sorted list, from `first`.
struct Batch {
  int expert;
  int first;
  int count;
};

/// Makes a Product one of experts. Its rows are then uses, numbered token · slots + slot.
struct Experts {
  Index count;
  const int* ids;  ///< the expert of each use
  int uses_per_input;
  const float* weight_scales;  ///< null for BF16 experts
  const float* input_scales;   ///< from quantize(), which also made x
  int* sorted_uses;            ///< scratch space, an entry for each use
  Batch* batches;              ///< likewise
};

void expert_linear(const Queue& queue, const Product& product, const Experts& experts, Bf16* y);

// routing.cu

struct Router {
  const float* logits;
  const float* bias;
  Index experts;
  Index slots;
};

void top_experts(const Queue& queue, Router router, RowPositions rows, Alarm alarm, int* ids);
void router_weights(const Queue& queue, Router router, const int* ids, float scale, Index rows,
                    float* y);
/// Writes the sorted list, and `batches` batches of at most `batch_size` uses. The last are empty.
void sort_by_expert(const Queue& queue, const Experts& experts, Index uses, int batch_size,
                    Index batches);
/// The input of FP8 experts: rows of whole blocks of E4M3 values, in the order that
/// expert_linear() reads them, and a scale for each block.
void quantize(const Queue& queue, const Bf16* x, Index rows, Index width, Bf16* y, float* scales);
void routed_sum(const Queue& queue, const Bf16* outputs, const float* weights, Index rows,
                Index slots, Index width, Bf16* y);

// indexer.cu

void summarize(const Queue& queue, const Bf16* keys, const Bf16* z, Index regions, Index region,
               Index width, Bf16* y);

struct Scoring {
  IndexerConfig indexer;
  RowPositions rows;
  Operand queries;  ///< a row for each head, rounded to E4M3
  const float* head_weights;
  Operand summaries;
  Index regions;
};

/// A group's heads must share a tile.
constexpr Index most_indexer_heads_per_group = 64;

void region_scores(const Queue& queue, const Scoring& scoring, Alarm alarm, float* y);

// selector.cu

void select_regions(const Queue& queue, IndexerConfig indexer, RowPositions rows,
                    const float* scores, Index regions, int* y);

// attention.cu

/// Each query sees the tokens of its listed regions, or a window if there are no lists.
struct Attention {
  Heads heads;
  RowPositions rows;
  Operand queries;  ///< a row for each head
  Operand keys;     ///< a row for each group, from position `first_key` on
  Operand values;
  Index first_key;
  Index window;
  const int* regions;  ///< [rows, groups, listed]
  Index listed;
  int region_bits;  ///< log2 of a region's tokens
  Index segments;   ///< no query has more
};

/// The floats of scratch space that attend() needs.
Index attention_scratch(const Queue& queue, const Attention& attention);
void attend(const Queue& queue, const Attention& attention, float* scratch, Bf16* y);

// dot16.cu

void dot16_steps(const Queue& queue, const float* acc, const Bf16* a, const Bf16* b, Index count,
                 float* y);
/// Whether this build has code that the device can run.
cudaError_t find_device_code();

}  // namespace step5::cuda::kernels
