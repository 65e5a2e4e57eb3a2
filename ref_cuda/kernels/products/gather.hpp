// The experts' inputs in the order of their batches, where the copy engine can fetch them.
#pragma once

#include "ref_cuda/kernels/products/batches.hpp"

namespace step5::cuda::kernels {

struct Gathered {
  Batches batches;
  /// A row for each place in the sorted list. When quantised, whole blocks of E4M3 values as FP16,
  /// with the even pairs of each 16 before the odd ones.
  Operand x;
  Scratch<std::byte> values;
  Scratch<float> scales;  ///< [block, place], when quantised
  Scratch<int> counter;   ///< zero, for blocks to share out work with
};

Gathered gather(const Queue& queue, const ProductInput& input, const Uses& uses, int batch_size,
                bool quantized);

}  // namespace step5::cuda::kernels
