// Shares a product with few rows out among the multiprocessors, and sizes their rings.
#include <algorithm>
#include <bit>

#include "ref_cuda/kernels/products/few_rows.hpp"
#include "ref_cuda/kernels/products/strip_kernel.cuh"

namespace step5::cuda::kernels {
namespace {

/// Over half a multiprocessor's memory: where two blocks fit, some get two while others get none.
constexpr int ring_bytes = 200 << 10;
constexpr int stage_bytes = 32 << 10;
constexpr int schedulers = 4;
constexpr int least_tile_outputs = 2 * a_rows;
constexpr int most_tile_outputs = most_strips * a_rows;
/// The widest input of FP8 experts, which a block keeps whole.
constexpr int most_quantized_inputs = 16384;

constexpr int round_up(Index value, int unit) {
  return static_cast<int>(ceil_div(value, unit) * unit);
}

Index count_tiles(std::span<const Projection> projections, int tile_outputs) {
  Index tiles = 0;
  for (const Projection& projection : projections)
    tiles += ceil_div(projection.weights.outputs, tile_outputs);
  return tiles;
}

/// The tile that leaves the busiest of `blocks` the least to do.
int choose_tile_outputs(std::span<const Projection> projections, Index blocks) {
  const bool widens = projections.front().weights.format != WeightFormat::bf16;
  const auto cost = [&](int outputs) {
    // Widening takes as long as the scheduler with the most strips does.
    const int widening = widens ? 2 * round_up(outputs, schedulers * a_rows) : 0;
    return ceil_div(count_tiles(projections, outputs), blocks) * (outputs + widening + 4);
  };
  int best = least_tile_outputs;
  for (int outputs = best + a_rows; outputs <= most_tile_outputs; outputs += a_rows) {
    if (cost(outputs) < cost(best)) best = outputs;
  }
  return best;
}

RingLayout lay_out_ring(const StripJob& job, WeightFormat format) {
  constexpr int alignment = 8 * box_row_bytes;
  const StretchShape shape = stretch_of(format);
  const bool is_fp8 = format == WeightFormat::e4m3;
  const int weight_bytes = job.tile_outputs * shape.weight_bytes();
  const int x_bytes = job.tokens * shape.inputs * 2;
  const int kept_bytes = is_fp8 ? job.stretches * x_bytes : 0;
  RingLayout ring{};
  ring.stretches =
      std::bit_floor<unsigned>(std::clamp(stage_bytes / weight_bytes, 1, job.stretches));
  while (ring.stretches > 1 && ring.stretches * x_bytes > stage_bytes) ring.stretches /= 2;
  ring.x = ring.stretches * weight_bytes;
  ring.block_scales = ring.x + (is_fp8 ? 0 : ring.stretches * x_bytes);
  ring.stage_bytes = round_up(
      ring.block_scales + ring.stretches * job.tile_outputs * shape.scale_bytes, alignment);
  ring.stages = std::min((ring_bytes - kept_bytes) / ring.stage_bytes, most_stages);
  ring.quantized = ring.stages * ring.stage_bytes;
  ring.input_scales = ring.quantized + kept_bytes;
  return ring;
}

void describe_operands(StripJob& job, const ProductInput& input,
                       std::span<const Projection> projections) {
  const WeightFormat format = projections.front().weights.format;
  const StretchShape shape = stretch_of(format);
  const int stretches = job.ring.stretches;
  if (format != WeightFormat::e4m3)
    job.x = slab_map(input.x, input.rows, {stretches * shape.x_slabs(), job.tokens});
  for (std::size_t i = 0; i < projections.size(); ++i) {
    const auto& [weights, y] = projections[i];
    job.values[i] =
        slab_map(weights.values, weights.outputs,
                 {stretches * shape.weight_slabs, job.tile_outputs}, weights.count, weights.stride);
    if (format == WeightFormat::nvfp4) {
      job.block_scales[i] = slab_map(weights.block_scales, weights.outputs,
                                     {stretches, job.tile_outputs, shape.scale_bytes},
                                     weights.count, weights.block_scale_stride);
    }
    job.targets[i] = {y, weights.scales, static_cast<int>(weights.outputs),
                      static_cast<int>(count_tiles(projections.first(i + 1), job.tile_outputs))};
  }
}

template <WeightFormat format, int outputs>
void launch_strips(const Queue& queue, const StripJob& job) {
  auto kernel = strip_kernel<Strip<format, outputs, b_rows>>;
  if constexpr (format != WeightFormat::e4m3) {
    if (job.tokens > b_rows) kernel = strip_kernel<Strip<format, outputs, few_rows>>;
  }
  launch(queue,
         {job.groups * job.group_blocks, (job.tile_outputs / outputs + copying_warps) * warp_size,
          job.ring.input_scales + job.stretches * sizeof(float)},
         kernel, job);
}

bool try_strips(const Queue& queue, const ProductInput& input, const Uses& uses,
                std::span<const Projection> projections) {
  if (!queue.hopper || input.rows == 0 ||
      input.rows > few_rows * Index{uses.ids == nullptr ? 1 : 8} || projections.empty() ||
      projections.size() > most_projections)
    return false;
  const WeightFormat format = projections.front().weights.format;
  if (input.width % stretch_of(format).inputs != 0) return false;
  if (format == WeightFormat::e4m3 && input.width > most_quantized_inputs) return false;

  const bool dense = uses.ids == nullptr;
  StripJob job{};
  job.input = input.x;
  job.uses = uses;
  job.slots = dense ? nullptr : projections.front().weights.slots;
  job.groups = dense ? 1 : input.rows * uses.per_input;
  job.tokens = dense ? input.rows : 1;
  job.stretches = input.width / stretch_of(format).inputs;
  // Many groups cannot share the multiprocessors evenly, so they come in waves of single tiles.
  const Index group_blocks = job.groups <= few_rows
                                 ? std::max<Index>(queue.multiprocessors / job.groups, 1)
                                 : count_tiles(projections, most_tile_outputs);
  job.tile_outputs = choose_tile_outputs(projections, group_blocks);
  job.tiles = count_tiles(projections, job.tile_outputs);
  job.block_tiles = ceil_div(job.tiles, group_blocks);
  job.group_blocks = ceil_div(job.tiles, job.block_tiles);
  job.ring = lay_out_ring(job, format);
  describe_operands(job, input, projections);

  if (format == WeightFormat::bf16) {
    launch_strips<WeightFormat::bf16, a_rows>(queue, job);
  } else if (format == WeightFormat::e4m3) {
    launch_strips<WeightFormat::e4m3, a_rows>(queue, job);
  } else if (job.tile_outputs > least_tile_outputs) {
    launch_strips<WeightFormat::nvfp4, a_rows>(queue, job);
  } else {
    launch_strips<WeightFormat::nvfp4, a_rows / 2>(queue, job);
  }
  return true;
}

}  // namespace

bool try_few_row_linear(const Queue& queue, const ProductInput& input,
                        std::span<const Projection> projections) {
  return try_strips(queue, input, {.experts = 1, .ids = nullptr, .per_input = 1}, projections);
}

bool try_few_use_expert_linear(const Queue& queue, const ProductInput& input, const Uses& uses,
                               std::span<const Projection> projections) {
  // Each use reads its expert anew, which costs little while few of them share one.
  const Index count = input.rows * uses.per_input;
  if (count > std::max<Index>(few_rows, uses.experts / 2)) return false;
  return try_strips(queue, input, uses, projections);
}

}  // namespace step5::cuda::kernels
