#pragma once

#include "ref_cuda/memory/stream.hpp"

namespace step5::cuda {

/// The peer of the products. It is loaded at run time, so that only the benchmark needs it.
class Cublas {
 public:
  explicit Cublas(const Stream& stream);

  /// False on a machine without the library.
  explicit operator bool() const { return handle_ != nullptr; }

  /// Queues y[rows, outputs] = x[rows, inputs] · w[outputs, inputs]ᵀ, with FP32 sums.
  void linear(const Bf16* x, const Bf16* w, Index rows, Index inputs, Index outputs, Bf16* y) const;

 private:
  Memory workspace_;
  std::shared_ptr<void> handle_;
};

}  // namespace step5::cuda
