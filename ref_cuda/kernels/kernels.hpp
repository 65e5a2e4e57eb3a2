// The kernels that need no tensor cores, as host functions that queue them. Arrays are dense and
// row-major. ref_cpu/scalar defines what each computes.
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
/// Reads memory for no other purpose than to put it in the cache, in place of what was there.
void read_through(const Queue& queue, std::byte* data, Index bytes);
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
void routed_sum(const Queue& queue, const Bf16* outputs, const float* weights, Index rows,
                Index slots, Index width, Bf16* y);

// dot16.cu

void dot16_steps(const Queue& queue, const float* acc, const Bf16* a, const Bf16* b, Index count,
                 float* y);
/// Whether this build has code that the device can run.
cudaError_t find_device_code();
/// Whether that code was compiled for sm_90a.
bool has_hopper_code();

}  // namespace step5::cuda::kernels
