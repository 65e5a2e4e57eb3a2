// Preparing the experts' inputs for tiles.
#pragma once

#include "ref_cuda/kernels/products/products.hpp"

namespace step5::cuda::kernels {

/// Uses of one expert that share a tile: `count` entries of the sorted list, from `first`.
struct Batch {
  int expert;
  int first;
  int count;
};

struct Batches {
  Index count;  ///< an upper bound, since only the device knows the ids; the last are empty
  Scratch<int> sorted_uses;
  Scratch<Batch> list;
};

/// Puts `count` uses into batches of at most `batch_size`.
Batches sort_by_expert(const Queue& queue, const Uses& uses, Index count, int batch_size);

/// The input of FP8 experts: rows of whole blocks of E4M3 values, each at its widened_place(), and
/// a scale for each block.
struct QuantizedInput {
  Operand x;
  Scratch<Bf16> values;
  Scratch<float> scales;
};

QuantizedInput quantize(const Queue& queue, const ProductInput& input);

}  // namespace step5::cuda::kernels
