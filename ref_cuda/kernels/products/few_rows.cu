// Shares a product with few rows out among the multiprocessors, and lays out their shared memory.
#include <algorithm>

#include "ref_cuda/kernels/products/few_rows.hpp"
#include "ref_cuda/kernels/products/strip_block.cuh"

namespace step5::cuda::kernels {
namespace {

/// Over half a multiprocessor's memory: where two blocks fit, some get two while others get none.
constexpr int ring_bytes = 160 << 10;
/// Blocks that come in waves do share one, to hide each other's start.
constexpr int wave_ring_bytes = 100 << 10;
/// The blocks of a cluster wait for each other. With the narrowest tiles they need slack for that,
/// and with wider ones a deep ring only lets some clusters fall behind.
constexpr int narrow_cluster_ring_bytes = 216 << 10;
constexpr int wide_cluster_ring_bytes = 136 << 10;

constexpr int narrowest_tile = warpgroup_rows / 2;
/// In a cluster, several such tiles in turn end sooner than one that is wider.
constexpr int widest_cluster_tile = warpgroup_rows + b_rows;

/// Every tile reads all of x again. From this many tokens on that crowds the paths from the L2
/// cache, so the blocks of a cluster share it.
constexpr int least_shared_tokens = 5;
/// With no more inputs than this, starting a block costs more than it gains to have many.
constexpr int short_row_inputs = 2048;

template <WeightFormat format, int Outputs, int Tokens>
__global__ void __launch_bounds__((most_strips + copying_warps) * warp_size, 1)
    strip_kernel(const __grid_constant__ StripJob job) {
#ifdef STEP5_HOPPER
  using Strip = std::conditional_t<
      format == WeightFormat::bf16, Bf16Strip<Tokens>,
      std::conditional_t<format == WeightFormat::e4m3, Fp8Strip, Nvfp4Strip<Outputs, Tokens>>>;
  __shared__ StageBarriers barriers;
  admit_next_kernel();
  StripBlock<Strip>(job, barriers).run();
#endif
}

template <WeightFormat format, int Outputs>
auto kernel_for(int tokens) {
  return tokens > b_rows ? strip_kernel<format, Outputs, few_rows>
                         : strip_kernel<format, Outputs, b_rows>;
}

auto choose_kernel(const StripJob& job, WeightFormat format) {
  using enum WeightFormat;
  if (format == bf16) return kernel_for<bf16, a_rows>(job.tokens);
  if (format == e4m3) return strip_kernel<e4m3, a_rows, b_rows>;
  return job.tile_outputs == job.strips * a_rows ? kernel_for<nvfp4, a_rows>(job.tokens)
                                                 : kernel_for<nvfp4, a_rows / 2>(job.tokens);
}

int count_tiles(std::span<const Projection> projections, int tile_outputs) {
  Index tiles = 0;
  for (const Projection& projection : projections) {
    tiles += ceil_div(projection.weights.outputs, tile_outputs);
  }
  return static_cast<int>(tiles);
}

/// The tile that leaves the busiest of `blocks` the least to do.
int choose_tile_outputs(std::span<const Projection> projections, Index inputs, Index blocks,
                        bool shares_x) {
  const WeightFormat format = projections.front().weights.format;
  const bool is_bf16 = format == WeightFormat::bf16;
  const bool is_nvfp4 = format == WeightFormat::nvfp4;
  const int unit = is_bf16 ? b_rows : is_nvfp4 ? warpgroup_rows : a_rows;
  const int most = shares_x  ? widest_cluster_tile
                   : is_bf16 ? 2 * warpgroup_rows
                             : most_strips * a_rows;
  const int tile_overhead = is_nvfp4 ? 28 : 4;  // in outputs, as measured
  const auto cost = [&](int outputs) {
    return ceil_div(count_tiles(projections, outputs), blocks) * (outputs + tile_overhead);
  };
  int best = is_bf16 && inputs <= short_row_inputs ? warpgroup_rows : narrowest_tile;
  for (int outputs = round_up(best + 1, unit); outputs <= most; outputs += unit) {
    if (cost(outputs) < cost(best)) best = outputs;
  }
  return best;
}

/// Clusters of four leave some multiprocessors out, so they serve only where those would be idle.
int choose_sharing_blocks(const Queue& queue, int tiles) {
  return 4 * tiles <= 3 * queue.multiprocessors ? 4 : 2;
}

int choose_ring_bytes(const StripJob& job) {
  if (job.sharing_blocks == 1) return ring_bytes;
  return job.tile_outputs == narrowest_tile ? narrow_cluster_ring_bytes : wide_cluster_ring_bytes;
}

int count_strips(WeightFormat format, int tile_outputs) {
  return (format == WeightFormat::e4m3 ? tile_outputs : round_up(tile_outputs, warpgroup_rows)) /
         a_rows;
}

StageLayout lay_out_stages(const StripJob& job, WeightFormat format, int ring) {
  constexpr int least_stages = 4;
  constexpr int alignment = 8 * box_row_bytes;
  const Stretch stretch = stretch_of(format);
  const bool is_fp8 = format == WeightFormat::e4m3;
  StageLayout layout{};
  const int weight_bytes = job.tile_outputs * stretch.weight_bytes();
  const int x_bytes = is_fp8 ? 0 : job.tokens * stretch.x_bytes();
  const int scale_bytes = job.tile_outputs * stretch.scale_bytes;
  const int kept_bytes = is_fp8 ? job.stretches * stretch.x_bytes() : 0;
  const int bytes = weight_bytes + x_bytes + scale_bytes;
  const int wanted_bytes = (format == WeightFormat::bf16 ? 16 : 28) << 10;
  const int most_stretches = least(ring / (least_stages * bytes), job.stretches);
  layout.stretches = std::max(least<int>(ceil_div(wanted_bytes, bytes), most_stretches), 1);
  layout.tile_turns = ceil_div(job.stretches, layout.stretches);
  layout.x = layout.stretches * weight_bytes;
  layout.block_scales = layout.x + layout.stretches * x_bytes;
  layout.stage_bytes = round_up(layout.block_scales + layout.stretches * scale_bytes, alignment);
  layout.stages = std::min(ring / layout.stage_bytes, most_stages);
  layout.quantized = layout.stages * layout.stage_bytes;
  layout.input_scales = layout.quantized + kept_bytes;
  return layout;
}

std::size_t shared_bytes(const StripJob& job, WeightFormat format) {
  // The last strips of BF16 may read past the ring.
  return job.layout.input_scales + (format == WeightFormat::e4m3 ? job.stretches * sizeof(float)
                                                                 : warpgroup_rows * box_row_bytes);
}

void describe_operands(StripJob& job, const ProductInput& input,
                       std::span<const Projection> projections) {
  const WeightFormat format = projections.front().weights.format;
  const Stretch stretch = stretch_of(format);
  const int stretches = job.layout.stretches;
  job.input = input.x;
  if (format != WeightFormat::e4m3) {
    job.x = slab_map(input.x, input.rows, {stretches * stretch.x_slabs(), job.tokens});
  }
  for (std::size_t i = 0; i < projections.size(); ++i) {
    const auto& [weights, y] = projections[i];
    job.values[i] = slab_map(weights.values, weights.outputs,
                             {stretches * stretch.weight_slabs, job.tile_outputs}, weights.count,
                             weights.stride);
    if (format == WeightFormat::nvfp4) {
      job.block_scales[i] = slab_map(weights.block_scales, weights.outputs,
                                     {stretches, job.tile_outputs, stretch.scale_bytes},
                                     weights.count, weights.block_scale_stride);
    }
    job.targets[i] = {weights.values, y, weights.scales, static_cast<int>(weights.outputs),
                      count_tiles(projections.first(i + 1), job.tile_outputs)};
  }
  job.targets[projections.size() - 1].end_tile = job.tiles;
}

bool try_strips(const Queue& queue, const ProductInput& input, const Uses& uses,
                std::span<const Projection> projections) {
  if (!queue.hopper || input.rows == 0 || projections.empty() ||
      projections.size() > most_projections)
    return false;
  const WeightFormat format = projections.front().weights.format;
  if (input.width % stretch_of(format).inputs != 0) return false;
  if (format == WeightFormat::e4m3 && input.width > warp_size * fp8_block) return false;

  const bool dense = uses.ids == nullptr;
  if (format == WeightFormat::nvfp4 && (!dense || input.rows == 1) &&
      try_one_row_each(queue, input, uses, projections)) {
    return true;
  }
  const Index groups = dense ? 1 : input.rows * uses.per_input;
  StripJob job{};
  job.uses = uses;
  job.slots = projections.front().weights.slots;
  job.tokens = dense ? input.rows : 1;
  job.stretches = input.width / stretch_of(format).inputs;
  // Many groups cannot share the multiprocessors evenly, so they come in waves of short blocks.
  const bool in_waves = groups > few_rows;
  const Index blocks = std::max<Index>(queue.multiprocessors / groups, 1);
  const bool shares_x = format == WeightFormat::bf16 && job.tokens >= least_shared_tokens;
  job.tile_outputs =
      in_waves ? warpgroup_rows : choose_tile_outputs(projections, input.width, blocks, shares_x);
  job.strips = count_strips(format, job.tile_outputs);
  const int tiles = count_tiles(projections, job.tile_outputs);
  job.sharing_blocks = shares_x ? choose_sharing_blocks(queue, tiles) : 1;
  job.tiles = round_up(tiles, job.sharing_blocks);
  const Index group_blocks =
      round_up(ceil_div(tiles, in_waves ? 2 : ceil_div(tiles, blocks)), job.sharing_blocks);
  job.layout = lay_out_stages(job, format, in_waves ? wave_ring_bytes : choose_ring_bytes(job));
  describe_operands(job, input, projections);
  launch(queue,
         {group_blocks, (job.strips + copying_warps) * warp_size, shared_bytes(job, format),
          job.sharing_blocks, uses.per_input, dense ? 1 : static_cast<int>(input.rows)},
         choose_kernel(job, format), job);
  return true;
}

}  // namespace

bool try_few_row_linear(const Queue& queue, const ProductInput& input,
                        std::span<const Projection> projections) {
  return input.rows <= few_rows &&
         try_strips(queue, input, {.experts = 1, .ids = nullptr, .per_input = 1}, projections);
}

bool try_few_use_expert_linear(const Queue& queue, const ProductInput& input, const Uses& uses,
                               std::span<const Projection> projections) {
  // Each use reads its expert anew, which costs little while few of them share one.
  return input.rows * uses.per_input <= std::max<Index>(few_rows, uses.experts / 2) &&
         try_strips(queue, input, uses, projections);
}

}  // namespace step5::cuda::kernels
