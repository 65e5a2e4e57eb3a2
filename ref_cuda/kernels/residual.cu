// The additions to the residual, and the norm that follows them, in one pass over each row.
#include "ref_cuda/kernels/vectors.cuh"

namespace step5::cuda::kernels {
namespace {

constexpr int row_threads = 512;

template <int Length>
__device__ Run<float, Length> routed_run(const RoutedOutputs& routed, Index row, int width,
                                         int first) {
  Run<float, Length> sum{};
  const Index first_use = row * routed.slots;
#pragma unroll 8
  for (int slot = 0; slot < routed.slots; ++slot) {
    const auto output = load_run<Length>(routed.outputs + (first_use + slot) * width + first);
    const float weight = routed.weights[first_use + slot];
    sum = make_run<Length>([&](int i) { return fmaf(output.values[i], weight, sum.values[i]); });
  }
  return make_run<Length>([&](int i) { return bf(sum.values[i]); });
}

template <int Length>
__device__ Run<float, Length> sum_run(const RowSum& sum, Index row, int width, int first) {
  const auto add = [](const Run<float, Length>& a, const Run<float, Length>& b) {
    return make_run<Length>([&](int i) { return a.values[i] + b.values[i]; });
  };
  const bool has_routed = sum.routed.outputs != nullptr;
  if (sum.residual.data == nullptr) return routed_run<Length>(sum.routed, row, width, first);
  const auto residual = load_run<Length>(sum.residual, row * width + first);
  if (sum.update.data == nullptr) return residual;
  const auto update = load_run<Length>(sum.update, row * width + first);
  return add(residual,
             has_routed ? add(routed_run<Length>(sum.routed, row, width, first), update) : update);
}

/// A block for each row. All warps make a stretch of it, and the first one adds up its squares.
template <int Length>
__global__ void __launch_bounds__(row_threads)
    row_kernel(RowSum sum, int width, float* total, RowNorm norm, Bf16* y) {
  constexpr int stretch = row_threads * Length;
  __shared__ alignas(chunk_bytes) float staged[stretch];
  __shared__ float factor;
  const Index row = blockIdx.x;
  const int own = threadIdx.x * Length;
  const bool normed = norm.weight != nullptr;
  admit_next_kernel();
  Run<float, Length> weight{};
  if (normed && own < width) weight = load_run<Length>(norm.weight + own);
  await_inputs();

  const auto input_of = [&](const Run<float, Length>& run) {
    return make_run<Length>(
        [&](int i) { return norm.round_input ? bf(run.values[i]) : run.values[i]; });
  };
  Run<float, Length> x{};  // of the first stretch
  float squares = 0.0F;
  for (int first = 0; first < width; first += stretch) {
    if (first + own < width) {
      const auto run = sum_run<Length>(sum, row, width, first + own);
      if (total != nullptr) store_run(run, total + row * width + first + own);
      if (!normed && y != nullptr) store_run(run, y + row * width + first + own);
      store_run(input_of(run), staged + own);
      if (first == 0) x = input_of(run);
    }
    if (!normed) continue;
    __syncthreads();
    if (warp_id() == 0) {
      const int count = least(stretch, width - first);
#pragma unroll 32
      for (int i = lane_id(); i < count; i += warp_size) {
        squares = fmaf(staged[i], staged[i], squares);
      }
      const float r = inverse_root(mean_of_lanes(squares, width) + norm.eps);
      if (lane_id() == 0) factor = r;  // the last stretch's stays
    }
    __syncthreads();
  }

  for (int first = own; normed && first < width; first += stretch) {
    if (first != own) {
      x = input_of(sum_run<Length>(sum, row, width, first));
      weight = load_run<Length>(norm.weight + first);
    }
    store_run(
        make_run<Length>([&](int i) { return (x.values[i] * factor) * (weight.values[i] + 1.0F); }),
        y + row * width + first);
  }
}

}  // namespace

void sum_rows(const Queue& queue, const RowSum& sum, Index rows, Index width, float* total,
              RowNorm norm, Bf16* y) {
  const bool wide = allow_wide_runs(width, sum.residual.data, sum.update.data, sum.routed.outputs,
                                    total, norm.weight, y);
  launch(queue, {rows, row_threads}, wide ? row_kernel<wide_run> : row_kernel<1>, sum,
         static_cast<int>(width), total, norm, y);
}

}  // namespace step5::cuda::kernels
