#include "ref_cuda/kernels/products/gather.hpp"
#include "ref_cuda/kernels/wgmma.cuh"

namespace step5::cuda::kernels {
namespace {

struct Destination {
  int* cursors;  ///< each expert's next free place
  int* sorted_uses;
  uint4* values;
  float* scales;
  int* counter;
  int row_chunks;
  WeightFormat format;
};

#ifdef STEP5_HOPPER

constexpr int block_chunks = fp8_block * sizeof(Bf16) / chunk_bytes;

/// Half a warp quantises a block in place, and returns its scale.
__device__ float quantize_block(uint4& chunk) {
  std::uint32_t words[] = {chunk.x, chunk.y, chunk.z, chunk.w};
  std::uint32_t sizes = 0;  // as integers, which rank NaN above all
#pragma unroll
  for (const std::uint32_t word : words) sizes = __vmaxu2(sizes, word & 0x7FFF7FFF);
#pragma unroll
  for (int half = block_chunks / 2; half > 0; half /= 2) {
    sizes = __vmaxu2(sizes, __shfl_xor_sync(all_lanes, sizes, half));
  }
  const float scale = activation_scale(decode_bf16(max(sizes & 0xFFFF, sizes >> 16)));
  const float inverse = 1.0F / scale;
#pragma unroll
  for (std::uint32_t& word : words) {
    word = encode_e4m3_pair(decode_bf16(word) * inverse, decode_bf16(word >> 16) * inverse);
  }
  const std::uint32_t even = words[0] | words[2] << 16;
  const std::uint32_t odd = words[1] | words[3] << 16;
  const bool is_first = lane_id() % 2 == 0;
  const std::uint32_t other = __shfl_xor_sync(all_lanes, is_first ? odd : even, 1);
  const Fragment wide = widen_to_fp16(is_first ? even : other, is_first ? other : odd);
  chunk = {wide.words[0], wide.words[2], wide.words[1], wide.words[3]};
  return scale;
}

/// Two lanes have a chunk each, and the first gets the even pairs of both.
__device__ uint4 even_pairs_first(uint4 chunk) {
  const bool is_first = lane_id() % 2 == 0;
  const std::uint32_t low = __shfl_xor_sync(all_lanes, is_first ? chunk.y : chunk.x, 1);
  const std::uint32_t high = __shfl_xor_sync(all_lanes, is_first ? chunk.w : chunk.z, 1);
  return is_first ? uint4{chunk.x, chunk.z, low, high} : uint4{low, high, chunk.y, chunk.w};
}

#endif

/// A warp reads a row, finds a place for each of its uses, and writes it there.
__global__ void gather_kernel(ProductInput input, Uses uses, Destination to) {
#ifdef STEP5_HOPPER
  constexpr int in_flight = 6;
  begin_kernel();
  const Index row = warp_item();
  if (row >= input.rows) return;
  if (row == 0 && lane_id() == 0) *to.counter = 0;
  const auto* x = reinterpret_cast<const uint4*>(input.x.row(row));
  const Index places = input.rows * uses.per_input;

  for (int first_use = 0; first_use < uses.per_input; first_use += warp_size) {
    const int count = least(warp_size, uses.per_input - first_use);
    const int use = row * uses.per_input + first_use + lane_id();
    const int own_place = lane_id() < count ? atomicAdd(&to.cursors[uses.ids[use]], 1) : 0;
    for (int first = 0; first < to.row_chunks; first += in_flight * warp_size) {
      const auto column = [&](int i) { return first + i * warp_size + lane_id(); };
      uint4 chunks[in_flight];
      float scales[in_flight] = {};
#pragma unroll
      for (int i = 0; i < in_flight; ++i) {
        chunks[i] = column(i) * chunk_bytes < input.x.pitch ? x[column(i)] : uint4{};
      }
      if (to.format == WeightFormat::e4m3) {
#pragma unroll
        for (int i = 0; i < in_flight; ++i) scales[i] = quantize_block(chunks[i]);
      } else if (to.format == WeightFormat::nvfp4) {
#pragma unroll
        for (uint4& chunk : chunks) chunk = even_pairs_first(chunk);
      }
      for (int lane = 0; lane < count; ++lane) {
        const Index place = __shfl_sync(all_lanes, own_place, lane);
#pragma unroll
        for (int i = 0; i < in_flight; ++i) {
          if (column(i) >= to.row_chunks) continue;
          to.values[place * to.row_chunks + column(i)] = chunks[i];
          if (to.scales == nullptr || column(i) % block_chunks != 0) continue;
          to.scales[column(i) / block_chunks * places + place] = scales[i];
        }
      }
    }
    if (lane_id() < count) to.sorted_uses[own_place] = use;
  }
#endif
}

}  // namespace

Gathered gather(const Queue& queue, const ProductInput& input, const Uses& uses, int batch_size,
                WeightFormat format) {
  const bool quantized = format == WeightFormat::e4m3;
  const Index count = input.rows * uses.per_input;
  const Index blocks = ceil_div(input.width, fp8_block);
  const Index pitch = quantized ? blocks * fp8_block * Index{sizeof(Bf16)} : input.x.pitch;
  const Scratch<int> cursors = queue.scratch<int>(uses.experts);
  const Scratch<std::byte> values = queue.scratch<std::byte>(count * pitch);
  const Gathered result{plan_batches(queue, uses, count, batch_size, cursors.get()),
                        {values.get(), pitch},
                        values,
                        quantized ? queue.scratch<float>(blocks * count) : nullptr,
                        queue.scratch<int>(1)};
  launch(queue, warp_for_each(input.rows), gather_kernel, input, uses,
         Destination{cursors.get(), result.batches.sorted_uses.get(),
                     reinterpret_cast<uint4*>(values.get()), result.scales.get(),
                     result.counter.get(), static_cast<int>(pitch / chunk_bytes), format});
  return result;
}

}  // namespace step5::cuda::kernels
