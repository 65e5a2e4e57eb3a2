// One pipelined mma.sync kernel, in three shapes.
#include <type_traits>

#include "ref_cuda/kernels/products/batches.hpp"
#include "ref_cuda/kernels/products/general.hpp"
#include "ref_cuda/kernels/products/tile_product.cuh"

namespace step5::cuda::kernels {
namespace {

/// Bound by the tensor cores. Block chains need two sets of sums, and so half the outputs.
template <Chain chain>
using Large = std::conditional_t<chain == Chain::whole, TileShape<256, 128, 64, 4, 2, 4>,
                                 TileShape<128, 128, 128, 4, 2, 4>>;
/// For products that have too few large tiles to fill the device. NVFP4 takes as many inputs
/// at a time as have one chunk of scales.
template <Chain chain>
using Medium = std::conditional_t<chain == Chain::nvfp4, TileShape<64, 64, 256, 2, 2, 2>,
                                  TileShape<64, 64, 128, 2, 2, 3>>;
/// Bound by memory: few outputs, so that there are many blocks, and long reads.
using Small = TileShape<32, 16, 256, 2, 2, 4>;

/// Blocks run through this many batches before the next outputs, so that those which run at the
/// same time share both weights and inputs in the cache.
constexpr int band_batches = 8;

struct Product {
  Matrices weights;
  Operand x;
  Index rows;  ///< for experts, uses
  Index inputs;
  Index outputs;
};

struct Experts {
  Uses uses;
  const float* input_scales;
  const int* sorted_uses;
  const Batch* batches;
};

template <class Output>
struct alignas(4 * sizeof(Output)) Four {
  Output values[4];
};

/// Stores up to four sums times `g`, in one piece where the row's width allows.
template <class Output>
__device__ void store_four(const float* sums, float g, int count, bool aligned, Output* y) {
  if (aligned) {
    const float4 four = *reinterpret_cast<const float4*>(sums);
    *reinterpret_cast<Four<Output>*>(y) = {Output(four.x * g), Output(four.y * g),
                                           Output(four.z * g), Output(four.w * g)};
  } else {
    for (int i = 0; i < least(count, 4); ++i) y[i] = Output(sums[i] * g);
  }
}

/// A dense product has no experts, and its batches are runs of consecutive rows.
template <class Mma, class Shape, Chain chain, class Output>
__global__ void __launch_bounds__(Shape::threads)
    product_kernel(Product product, Experts experts, int batches, Output* y) {
  begin_kernel();
  using Multiplier = TileProduct<Mma, Shape, chain>;
  constexpr bool is_fp8 = chain == Chain::fp8_blocks;
  const int band_blocks = band_batches * ceil_div(product.outputs, Shape::outputs);
  const int band_start = blockIdx.x / band_blocks * band_batches;
  const int band_size = least(band_batches, batches - band_start);
  const int index = band_start + blockIdx.x % band_blocks % band_size;
  const Index first_output = blockIdx.x % band_blocks / band_size * Shape::outputs;

  const bool dense = experts.uses.ids == nullptr;
  const int first_row = index * Shape::tokens;
  const Batch batch = dense
                          ? Batch{0, first_row, least<int>(Shape::tokens, product.rows - first_row)}
                          : experts.batches[index];
  if (batch.count == 0) return;
  const Matrices& weights = product.weights;
  const Index slot = weights.slots == nullptr ? batch.expert : weights.slots[batch.expert];
  if (slot < 0) return;
  const auto use_of = [&](int token) {
    return dense ? batch.first + token : experts.sorted_uses[batch.first + token];
  };

  const Index scale_row =
      batch.expert * ceil_div(product.outputs, fp8_block) + first_output / fp8_block;
  const TileWork work{
      .weights = {weights.values.row(first_output) + slot * weights.stride, weights.values.pitch},
      .block_scales = {weights.block_scales.row(first_output) + slot * weights.block_scale_stride,
                       weights.block_scales.pitch},
      .x = product.x,
      .outputs = least<int>(Shape::outputs, product.outputs - first_output),
      .tokens = batch.count,
      .inputs = static_cast<int>(product.inputs),
      .weight_scales =
          is_fp8 ? weights.scales + scale_row * ceil_div(product.inputs, fp8_block) : nullptr,
      .input_scales = experts.input_scales};
  auto& shared = shared_memory<typename Multiplier::Shared>();
  Multiplier::run(shared, work, [&](int token) -> Index {
    return dense ? use_of(token) : use_of(token) / experts.uses.per_input;
  });

  constexpr int row_threads = Shape::outputs / 4;
  const int output = threadIdx.x % row_threads * 4;
  if (output >= work.outputs) return;
  const float g = is_fp8 || weights.scales == nullptr ? 1.0F : weights.scales[batch.expert];
#pragma unroll 4
  for (int token = threadIdx.x / row_threads; token < work.tokens;
       token += Shape::threads / row_threads) {
    for (int i = 0; weights.bias != nullptr && i < least(work.outputs - output, 4); ++i)
      shared.sums[token][output + i] += weights.bias[first_output + output + i];
    store_four(&shared.sums[token][output], g, work.outputs - output, product.outputs % 4 == 0,
               y + use_of(token) * product.outputs + first_output + output);
  }
}

template <class Shape, Chain chain>
constexpr Index shared_bytes = sizeof(typename TileProduct<TensorCores, Shape, chain>::Shared);

/// For experts this is an upper bound, since only the device knows the ids.
template <class Shape>
Index batch_count(const Product& product, const Experts& experts) {
  if (experts.uses.ids == nullptr) return ceil_div(product.rows, Shape::tokens);
  return least(product.rows, product.rows / Shape::tokens + experts.uses.experts);
}

template <class Shape>
Index block_count(const Product& product, const Experts& experts) {
  return batch_count<Shape>(product, experts) * ceil_div(product.outputs, Shape::outputs);
}

template <class Shape, Chain chain, class Output>
void multiply_as(const Queue& queue, const Product& product, Experts experts, Output* y) {
  const Index batches = batch_count<Shape>(product, experts);
  Batches sorted{};
  if (experts.uses.ids != nullptr) {
    sorted = sort_by_expert(queue, experts.uses, product.rows, Shape::tokens);
    experts.sorted_uses = sorted.sorted_uses.get();
    experts.batches = sorted.list.get();
  }
  const Grid grid{block_count<Shape>(product, experts), Shape::threads, shared_bytes<Shape, chain>};
  with_mma(queue, [&](auto mma) {
    launch(queue, grid, product_kernel<decltype(mma), Shape, chain, Output>, product, experts,
           static_cast<int>(batches), y);
  });
}

template <Chain chain, class Output>
void multiply(const Queue& queue, const Product& product, const Experts& experts, Output* y) {
  const Index rows_per_matrix =
      product.rows / (experts.uses.ids == nullptr ? 1 : experts.uses.experts);
  if constexpr (chain == Chain::whole || chain == Chain::fp8_blocks) {
    if (rows_per_matrix > Medium<chain>::tokens &&
        shared_bytes<Large<chain>, chain> <= queue.shared_bytes &&
        2 * block_count<Large<chain>>(product, experts) >= queue.multiprocessors) {
      return multiply_as<Large<chain>, chain>(queue, product, experts, y);
    }
  }
  if (rows_per_matrix > Small::tokens) {
    return multiply_as<Medium<chain>, chain>(queue, product, experts, y);
  }
  multiply_as<Small, chain>(queue, product, experts, y);
}

void multiply_whole(const Queue& queue, const Product& product, const Experts& experts, Bf16* y) {
  if (product.weights.format == WeightFormat::nvfp4) {
    return multiply<Chain::nvfp4>(queue, product, experts, y);
  }
  multiply<Chain::whole>(queue, product, experts, y);
}

}  // namespace

void general_linear(const Queue& queue, const ProductInput& input, const Projection& projection) {
  const auto& [weights, y] = projection;
  multiply_whole(queue, {weights, input.x, input.rows, input.width, weights.outputs}, {}, y);
}

void general_router_logits(const Queue& queue, const ProductInput& input, const Matrices& router,
                           float* y) {
  multiply<Chain::blocks>(queue, {router, input.x, input.rows, input.width, router.outputs}, {}, y);
}

void general_expert_linear(const Queue& queue, const ProductInput& input, const Uses& uses,
                           const Projection& projection) {
  const auto& [weights, y] = projection;
  Product product{weights, input.x, input.rows * uses.per_input, input.width, weights.outputs};
  if (weights.format != WeightFormat::e4m3) return multiply_whole(queue, product, {uses}, y);
  const QuantizedInput quantized = quantize(queue, input);
  product.x = quantized.x;
  multiply<Chain::fp8_blocks>(queue, product, {uses, quantized.scales.get()}, y);
}

}  // namespace step5::cuda::kernels
