#include "ref_cuda/kernels/fp32/fp32.hpp"
#include "ref_cuda/kernels/launch.cuh"

namespace step5::cuda::kernels {
namespace {

/// Element i always goes to lane i mod 32, so a lane reads back what it wrote itself.
struct WarpTeam {
  template <class Body>
  __device__ void each(int count, Body body) const {
#pragma unroll 4
    for (int i = lane_id(); i < count; i += warp_size) body(i);
  }

  template <class Term>
  __device__ float sum(int count, Term term) const {
    return fold(count, term, 0.0F, [](float a, float b) { return a + b; });
  }

  template <class Term>
  __device__ float most(int count, Term term) const {
    return fold(count, term, -HUGE_VALF, [](float a, float b) { return a > b ? a : b; });
  }

  __device__ void sync() const { __syncwarp(); }

 private:
  template <class Term, class Combine>
  __device__ float fold(int count, Term term, float value, Combine combine) const {
    each(count, [&](int i) { value = combine(value, term(i)); });
    return fold_lanes(value, combine);
  }
};

template <class Known>
__global__ void task_kernel(Known task, Index items) {
  begin_kernel();
  if (warp_item() < items) task(WarpTeam{}, warp_item());
}

}  // namespace

void run_task(const Queue& queue, const fp32::Task& task, Index items) {
  std::visit(
      [&]<class Known>(const Known& known) {
        launch(queue, warp_for_each(items), task_kernel<Known>, known, items);
      },
      task);
}

}  // namespace step5::cuda::kernels
