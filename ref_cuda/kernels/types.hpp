// What kernels are handed. Their pointers are to device memory, or to pinned host memory.
#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>
#include <functional>
#include <memory>

#include "ref_cpu/formats/numbers.hpp"

namespace step5::cuda {

constexpr Index round_up(Index value, Index unit) { return ceil_div(value, unit) * unit; }

/// Throws an EnvironmentError that names `action`, unless `status` is success.
void check(cudaError_t status, const char* action);

/// Uninitialised device memory that may be dropped as soon as the work on it is queued.
template <class Element>
using Scratch = std::shared_ptr<Element>;

/// Where kernels run, and what they need to know about it.
struct Queue {
  cudaStream_t stream = nullptr;
  bool emulated = false;  ///< dot16 on the ordinary cores
  Index multiprocessors = 0;
  Index shared_bytes = 0;  ///< the most that one block may have
  /// Whether the kernels written for sm_90a may run. Never when emulated.
  bool hopper = false;
  std::function<Scratch<std::byte>(Index bytes)> allocate;
  /// What the budget still allows, for kernels that have a slower way with less.
  std::function<Index()> room;

  template <class Element>
  Scratch<Element> scratch(Index count) const {
    return std::reinterpret_pointer_cast<Element>(allocate(count * Index{sizeof(Element)}));
  }
};

class Bf16 {
 public:
  Bf16() = default;
  STEP5_HOST_DEVICE explicit Bf16(float value) {
#ifdef __CUDA_ARCH__
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(code_) : "f"(value));
#else
    code_ = encode_bf16(value);
#endif
  }
  STEP5_HOST_DEVICE operator float() const { return decode_bf16(code_); }

 private:
  std::uint16_t code_;
};

/// BF16 or FP32 values, for the ops that take either.
struct Floats {
  const void* data;
  bool is_bf16;

  STEP5_HOST_DEVICE float operator[](Index i) const {
    return is_bf16 ? static_cast<const Bf16*>(data)[i] : static_cast<const float*>(data)[i];
  }
};

/// The unit in which operands are copied to shared memory.
constexpr int chunk_bytes = 16;

/// Rows for the tensor cores: each is filled up with zeros to a whole number of chunks.
struct Operand {
  const std::byte* data;
  Index pitch;  ///< bytes in a row

  STEP5_HOST_DEVICE const std::byte* row(Index index) const { return data + index * pitch; }
};

/// The position of each row.
struct RowPositions {
  Index count;
  Index first;
  const Index* scattered;  ///< null when they are consecutive

  STEP5_HOST_DEVICE Index operator[](Index row) const {
    return scattered != nullptr ? scattered[row] : first + row;
  }
};

/// Where a kernel reports a score that is not finite. The word keeps the least
/// (check << 32 | position), which is the one that the CPU would have stopped at.
struct Alarm {
  unsigned long long* word;
  unsigned long long check;
};

}  // namespace step5::cuda
