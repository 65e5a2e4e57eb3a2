#include "ref_cuda/kernels/fp32/fp32.hpp"
#include "ref_cuda/kernels/launch.cuh"

namespace step5::cuda::kernels {
namespace {

constexpr int team_threads = 256;
constexpr int shared_terms = 2048;

/// With fewer items than this for each multiprocessor, warps would mostly wait for their loads.
constexpr int items_to_fill = 32;

/// Element i is always added by lane i mod 32, so both teams give the same bits.
template <class Team>
struct Folding {
  template <class Term>
  __device__ float sum(int count, Term term) const {
    return fold(count, term, 0.0F, [](float a, float b) { return a + b; });
  }

  template <class Term>
  __device__ float most(int count, Term term) const {
    return fold(count, term, -HUGE_VALF, [](float a, float b) { return a > b ? a : b; });
  }

 private:
  template <class Term, class Combine>
  __device__ float fold(int count, Term term, float value, Combine combine) const {
    static_cast<const Team&>(*this).hand_to_lanes(count, term,
                                                  [&](float x) { value = combine(value, x); });
    return fold_lanes(value, combine);
  }
};

struct WarpTeam : Folding<WarpTeam> {
  /// A lane reads back what it wrote itself.
  template <class Body>
  __device__ void each(int count, Body body) const {
#pragma unroll 4
    for (int i = lane_id(); i < count; i += warp_size) body(i);
  }

  template <class Term, class Take>
  __device__ void hand_to_lanes(int count, Term term, Take take) const {
    each(count, [&](int i) { take(term(i)); });
  }

  __device__ void sync() const { __syncwarp(); }
};

struct BlockTeam : Folding<BlockTeam> {
  float* terms;

  template <class Body>
  __device__ void each(int count, Body body) const {
    __syncthreads();
#pragma unroll 4
    for (int i = threadIdx.x; i < count; i += team_threads) body(i);
    __syncthreads();
  }

  /// All threads compute the terms, and then every warp takes all of them.
  template <class Term, class Take>
  __device__ void hand_to_lanes(int count, Term term, Take take) const {
    for (int first = 0; first < count; first += shared_terms) {
      const int some = least(count - first, shared_terms);
      each(some, [&](int i) { terms[i] = term(first + i); });
      WarpTeam{}.each(some, [&](int i) { take(terms[i]); });
    }
  }

  __device__ void sync() const {}
};

template <class Known>
__global__ void warp_task_kernel(Known task, Index items) {
  begin_kernel();
  if (warp_item() < items) task(WarpTeam{}, warp_item());
}

template <class Known>
__global__ void block_task_kernel(Known task) {
  __shared__ float terms[shared_terms];
  begin_kernel();
  task(BlockTeam{{}, terms}, blockIdx.x);
}

}  // namespace

void run_task(const Queue& queue, const fp32::Task& task, Index items) {
  std::visit(
      [&]<class Known>(const Known& known) {
        if (items < items_to_fill * queue.multiprocessors) {
          launch(queue, {items, team_threads}, block_task_kernel<Known>, known);
        } else {
          launch(queue, warp_for_each(items), warp_task_kernel<Known>, known, items);
        }
      },
      task);
}

}  // namespace step5::cuda::kernels
