// NVFP4 products of one row, or of experts that each get one, whose speed is that of the widening.
// A warp takes a strip of outputs through their chains with mma.sync, which leaves it more time for
// that than wgmma does. It fetches its own weights, so the warps share nothing but the row.
#include <algorithm>

#include "ref_cuda/kernels/products/few_rows.hpp"
#include "ref_cuda/kernels/products/one_row_strip.cuh"

namespace step5::cuda::kernels {
namespace {

constexpr int schedulers = 4;
template <int Outputs>
constexpr int most_warps = Outputs == narrow_strip ? schedulers : 4 * schedulers;

#ifdef STEP5_HOPPER

__device__ RowJob::Target target_of(const RowJob& job, int strip) {
  int which = 0;
#pragma unroll
  for (int i = 1; i < most_projections; ++i) which += strip >= job.first_strips[i];
  return job.targets[which];
}

#endif

/// Shared memory holds each warp's ring, then the row, then the barrier for the row.
template <int Outputs>
__global__ void __launch_bounds__(most_warps<Outputs>* warp_size, 1)
    one_row_kernel(const __grid_constant__ RowJob job) {
#ifdef STEP5_HOPPER
  constexpr int depth = ring_stages<Outputs>;
  admit_next_kernel();
  const int warp = __shfl_sync(all_lanes, warp_id(), 0);
  const int warps = blockDim.x / warp_size;
  const std::byte* row = job.x.row(blockIdx.z);
  const int row_bytes = job.stages * stage_inputs * sizeof(Bf16);
  const int line = (threadIdx.x * gridDim.x + blockIdx.x) * line_bytes;
  if (line < row_bytes) prefetch_line(row + line);

  const int strip = blockIdx.x * warps + warp;
  const RowJob::Target target = target_of(job, strip);
  const int first_output = (strip - target.first_strip) * Outputs;
  const int use = blockIdx.z * gridDim.y + blockIdx.y;
  int expert = 0;
  int slot = 0;
  if (job.ids != nullptr) {
    await_inputs();
    expert = job.ids[use];
    slot = job.slots == nullptr ? expert : job.slots[expert];
    if (slot < 0) return;
  }

  RowRing<Outputs>* rings = &shared_memory<RowRing<Outputs>>();
  auto* x = reinterpret_cast<uint2*>(rings + warps);
  auto& x_arrived = *reinterpret_cast<Barrier*>(x + row_bytes / sizeof(uint2));
  const int stages = strip < job.strips ? job.stages : 0;
  RowFetcher<Outputs> fetcher(job, target, slot, first_output, rings[warp]);
#pragma unroll 1
  for (int stage = 0; stage < depth - 1; ++stage) {
    fetcher.fetch(stage, stage, stage < stages);
    if (stage > 0) continue;
    // The row comes second, or it would wait in memory's queue behind the whole ring.
    await_inputs();
    if (threadIdx.x == 0) {
      x_arrived.init(1);
      publish_barriers();
      x_arrived.arrive_expecting(row_bytes);
      copy_bytes_async(x, row, row_bytes, x_arrived);
    }
    __syncthreads();
  }
  const float g = target.g[expert];
  if (stages == 0) return;
  x_arrived.wait(0);

  RowChains<Outputs> chains;
  int place = 0;
  int free_place = depth - 1;
#pragma unroll 1
  for (int stage = 0; stage < job.stages; ++stage, x += 4 * stage_steps) {
    await_copies<depth - 2>();
    __syncwarp();
    const int ahead = stage + depth - 1;
    chains.add(rings[warp][place], x,
               [&] { fetcher.fetch(ahead, free_place, ahead < job.stages); });
    free_place = place;
    place = place + 1 == depth ? 0 : place + 1;
  }
  const Sums& sums = chains.finish();
#pragma unroll
  for (int half = 0; half < chains.halves; ++half) {
    const int output = first_output + Sums::a_row(2 * half);
    if (lane_id() % 4 == 0 && output < target.outputs) {
      target.y[Index{use} * target.outputs + output] = Bf16(sums.values[2 * half] * g);
    }
  }
#endif
}

template <int Outputs>
bool launch_strips(const Queue& queue, const ProductInput& input, const Uses& uses,
                   std::span<const Projection> projections) {
  const Matrices& first = projections.front().weights;
  RowJob job{.x = input.x,
             .ids = uses.ids,
             .slots = first.slots,
             .stride = first.stride,
             .block_scale_stride = first.block_scale_stride,
             .stages = static_cast<int>(input.width / stage_inputs)};
  std::ranges::fill(job.first_strips, INT_MAX);
  for (int i = 0; const auto& [weights, y] : projections) {
    job.first_strips[i] = job.strips;
    job.targets[i++] = {weights.values.data,
                        weights.block_scales.data,
                        weights.scales,
                        y,
                        static_cast<int>(weights.outputs),
                        job.strips};
    job.strips += ceil_div(weights.outputs, Outputs);
  }
  // One block for each multiprocessor if they can hold all strips, or else waves of small ones.
  const Index use_blocks = queue.multiprocessors / (input.rows * uses.per_input);
  const bool fits = job.strips <= use_blocks * most_warps<Outputs>;
  const Index warps = fits ? ceil_div(job.strips, use_blocks) : schedulers;
  const Index bytes = warps * sizeof(RowRing<Outputs>) + input.width * sizeof(Bf16) + chunk_bytes;
  if (bytes > queue.shared_bytes) return false;
  launch(queue,
         {ceil_div(job.strips, warps), static_cast<int>(warps) * warp_size,
          static_cast<std::size_t>(bytes), 1, uses.per_input, static_cast<int>(input.rows)},
         one_row_kernel<Outputs>, job);
  return true;
}

}  // namespace

bool try_one_row_each(const Queue& queue, const ProductInput& input, const Uses& uses,
                      std::span<const Projection> projections) {
  if (input.width % stage_inputs != 0) return false;
  Index outputs = 0;
  for (const Projection& projection : projections) outputs += projection.weights.outputs;
  const bool narrow =
      outputs * input.rows * uses.per_input <= queue.multiprocessors * schedulers * narrow_strip;
  return (narrow ? launch_strips<narrow_strip> : launch_strips<a_rows>)(queue, input, uses,
                                                                        projections);
}

}  // namespace step5::cuda::kernels
