// Single dot16 steps, for the start-up probe.
#include "ref_cuda/kernels/mma.cuh"

namespace step5::cuda::kernels {
namespace {

/// A warp does one case 128 times over. Which copy is kept changes from case to case, so that
/// every place in the tile is probed.
template <class Mma>
__global__ void dot16_kernel(const float* acc, const Bf16* a, const Bf16* b, Index count,
                             float* y) {
  begin_kernel();
  const Index item = warp_item();
  if (item >= count) return;
  const auto* a_pairs = reinterpret_cast<const std::uint32_t*>(a + item * dot16_width);
  const auto* b_pairs = reinterpret_cast<const std::uint32_t*>(b + item * dot16_width);
  const int low = lane_id() % 4;
  const int high = low + 4;

  Sums sums{acc[item], acc[item], acc[item], acc[item]};
  Mma::mma(sums, {a_pairs[low], a_pairs[low], a_pairs[high], a_pairs[high]},
           {b_pairs[low], b_pairs[high]}, 0);
  if (lane_id() == item % warp_size) y[item] = sums.values[item / warp_size % 4];
}

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
__device__ int compiled_for_hopper = 1;
#else
__device__ int compiled_for_hopper = 0;
#endif

}  // namespace

bool has_hopper_code() {
  static const bool has = [] {
    int value = 0;
    check(cudaMemcpyFromSymbol(&value, compiled_for_hopper, sizeof value), "reading device code");
    return value != 0;
  }();
  return has;
}

void dot16_steps(const Queue& queue, const float* acc, const Bf16* a, const Bf16* b, Index count,
                 float* y) {
  with_mma(queue, [&](auto mma) {
    launch(queue, warp_for_each(count), dot16_kernel<decltype(mma)>, acc, a, b, count, y);
  });
}

cudaError_t find_device_code() {
  cudaFuncAttributes attributes;
  return cudaFuncGetAttributes(&attributes, dot16_kernel<TensorCores>);
}

}  // namespace step5::cuda::kernels
