#include "ref_cuda/kernels/wgmma.cuh"
#include "ref_cuda/kernels/wgmma_probe.hpp"

namespace step5::cuda::kernels {
namespace {

struct Operands {
  Tile<warpgroup_rows, box_row_bytes> a;
  Tile<b_rows, box_row_bytes> b;
};

/// A warpgroup does one case 512 times over. Which copy is kept changes from case to case, so that
/// every place in the tile is probed.
template <WgmmaForm form>
__global__ void wgmma_kernel(const float* acc, const Bf16* a, const Bf16* b, float* y) {
#ifdef STEP5_HOPPER
  begin_kernel();
  const Index item = blockIdx.x;
  const auto pair_of = [&](const Bf16* values, int pair) {
    const Bf16* two = values + item * dot16_width + 2 * pair;
    return form == WgmmaForm::fp16_registers
               ? widen_to_fp16(encode_e4m3_pair(two[0], two[1]), 0).words[0]
               : *reinterpret_cast<const std::uint32_t*>(two);
  };
  const auto fill = [&](auto& tile, const Bf16* values) {
    if (threadIdx.x >= 2 * tile.rows) return;
    const int first = threadIdx.x % 2 * 4;
    *tile.chunk(threadIdx.x / 2, threadIdx.x % 2) = {
        pair_of(values, first), pair_of(values, first + 1), pair_of(values, first + 2),
        pair_of(values, first + 3)};
  };
  auto& shared = shared_memory<Operands>();
  fill(shared.a, a);
  fill(shared.b, b);
  publish_shared();
  __syncthreads();

  const std::uint32_t low = pair_of(a, lane_id() % 4);
  const std::uint32_t high = pair_of(a, lane_id() % 4 + 4);
  Fragment held{low, low, high, high};
  Sums sums[] = {{acc[item], acc[item], acc[item], acc[item]}};
  begin_products(sums, held);
  if constexpr (form == WgmmaForm::shared) {
    wgmma(sums, SharedRows(&shared.a), SharedRows(&shared.b));
  } else if constexpr (form == WgmmaForm::registers) {
    wgmma(sums, held, SharedRows(&shared.b));
  } else {
    wgmma(sums, Fp16Fragment{held}, SharedRows(&shared.b));
  }
  commit_products();
  await_products<0>(sums);
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    if (item % (4 * warpgroup_threads) == 4 * threadIdx.x + i) y[item] = sums[0].values[i];
  }
#endif
}

}  // namespace

void wgmma_steps(const Queue& queue, WgmmaForm form, const float* acc, const Bf16* a, const Bf16* b,
                 Index count, float* y) {
  const auto kernel = form == WgmmaForm::shared      ? wgmma_kernel<WgmmaForm::shared>
                      : form == WgmmaForm::registers ? wgmma_kernel<WgmmaForm::registers>
                                                     : wgmma_kernel<WgmmaForm::fp16_registers>;
  launch(queue, {count, warpgroup_threads, sizeof(Operands)}, kernel, acc, a, b, y);
}

}  // namespace step5::cuda::kernels
