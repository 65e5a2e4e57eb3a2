// The experts' inputs in the order of their batches, where the copy engine can fetch them.
#pragma once

#include "ref_cuda/kernels/products/batches.hpp"

namespace step5::cuda::kernels {

struct Gathered {
  Batches batches;
  /// A row for each place in the sorted list. For FP8 weights, whole blocks of E4M3 values as FP16.
  /// For those and for NVFP4, the even pairs of each 16 stand before the odd ones, so that a lane
  /// of the tensor cores meets four neighbouring weights.
  Operand x;
  Scratch<std::byte> values;
  Scratch<float> scales;  ///< [block, place], for FP8
  Scratch<int> counter;   ///< zero, for blocks to share out work with
};

Gathered gather(const Queue& queue, const ProductInput& input, const Uses& uses, int batch_size,
                WeightFormat format);

}  // namespace step5::cuda::kernels
