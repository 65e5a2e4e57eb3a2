// Runs of elements that one thread reads or writes with wide accesses.
#pragma once

#include "ref_cuda/kernels/launch.cuh"

namespace step5::cuda::kernels {

/// The length of a run where sizes and addresses allow it. Elsewhere it is 1.
constexpr int wide_run = chunk_bytes / sizeof(Bf16);

template <class... Pointers>
bool allow_wide_runs(Index width, Pointers... pointers) {
  return width % wide_run == 0 &&
         ((reinterpret_cast<std::uintptr_t>(pointers) % chunk_bytes == 0) && ...);
}

template <class Element, int Length>
struct alignas(Length < wide_run ? sizeof(Element) : chunk_bytes) Run {
  Element values[Length];
};

template <int Length, class Element>
__device__ Run<float, Length> load_run(const Element* from) {
  const auto stored = *reinterpret_cast<const Run<Element, Length>*>(from);
  Run<float, Length> run;
#pragma unroll
  for (int i = 0; i < Length; ++i) run.values[i] = stored.values[i];
  return run;
}

template <int Length>
__device__ Run<float, Length> load_run(Floats from, Index first) {
  return from.is_bf16 ? load_run<Length>(static_cast<const Bf16*>(from.data) + first)
                      : load_run<Length>(static_cast<const float*>(from.data) + first);
}

/// Rounds to the type of `to`.
template <int Length, class Element>
__device__ void store_run(const Run<float, Length>& run, Element* to) {
  Run<Element, Length> stored;
#pragma unroll
  for (int i = 0; i < Length; ++i) stored.values[i] = Element(run.values[i]);
  *reinterpret_cast<Run<Element, Length>*>(to) = stored;
}

/// run[i] = formula(i)
template <int Length, class Formula>
__device__ Run<float, Length> make_run(Formula formula) {
  Run<float, Length> run;
#pragma unroll
  for (int i = 0; i < Length; ++i) run.values[i] = formula(i);
  return run;
}

}  // namespace step5::cuda::kernels
