// The router's logits for few rows. Its chains are short and independent, so each gets a warp,
// whose weights wait in registers for the input.
#include "ref_cuda/kernels/mma.cuh"
#include "ref_cuda/kernels/products/few_rows.hpp"

namespace step5::cuda::kernels {
namespace {

constexpr int most_chains = 32;
constexpr int chain_steps = fp8_block / dot16_width;
/// A block's outputs and tokens. Half an A is left empty, for the sake of more blocks.
constexpr int side = b_rows;

/// Each lane takes four neighbouring values of every step: the order within a step changes no bit.
__device__ void load_chain(uint2 (&steps)[chain_steps], Operand matrix, Index row, Index rows) {
  const auto* values = reinterpret_cast<const uint2*>(matrix.row(least(row, rows - 1)));
#pragma unroll
  for (int step = 0; step < chain_steps; ++step) {
    steps[step] = values[(warp_id() * chain_steps + step) * 4 + lane_id() % 4];
  }
}

__global__ void __launch_bounds__(most_chains* warp_size)
    router_kernel(ProductInput input, Operand router, int outputs, float* y) {
  __shared__ float2 chains[most_chains][warp_size];
  admit_next_kernel();
  const int output_blocks = (outputs + side - 1) / side;
  const int output = blockIdx.x % output_blocks * side + Sums::a_row(0);
  const int first_token = blockIdx.x / output_blocks * side;
  uint2 weights[chain_steps];
  uint2 x[chain_steps];
  load_chain(weights, router, output, outputs);
  await_inputs();
  load_chain(x, input.x, first_token + lane_id() / 4, input.rows);

  Sums sums = {};
#pragma unroll
  for (int step = 0; step < chain_steps; ++step) {
    TensorCores::mma(sums, {weights[step].x, 0, weights[step].y, 0}, {x[step].x, x[step].y}, 0);
  }
  chains[warp_id()][lane_id()] = {sums.values[0], sums.values[1]};
  __syncthreads();
  if (warp_id() != 0 || output >= outputs) return;

  float totals[2] = {};
#pragma unroll 16
  for (int chain = 0; chain < blockDim.x / warp_size; ++chain) {
    totals[0] += chains[chain][lane_id()].x;
    totals[1] += chains[chain][lane_id()].y;
  }
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const Index token = first_token + Sums::b_row(i);
    if (token < input.rows) y[token * outputs + output] = totals[i];
  }
}

}  // namespace

bool try_few_row_router_logits(const Queue& queue, const ProductInput& input,
                               const Matrices& router, float* y) {
  const Index chains = input.width / fp8_block;
  if (!queue.hopper || input.rows > few_rows || input.width % fp8_block != 0 ||
      chains > most_chains) {
    return false;
  }
  launch(queue,
         {ceil_div(router.outputs, side) * ceil_div(input.rows, side),
          static_cast<int>(chains) * warp_size},
         router_kernel, input, router.values, static_cast<int>(router.outputs), y);
  return true;
}

}  // namespace step5::cuda::kernels
