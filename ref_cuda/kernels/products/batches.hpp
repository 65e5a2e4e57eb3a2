// Preparing the experts' inputs for tiles.
#pragma once

#include "ref_cuda/kernels/products/products.hpp"

namespace step5::cuda::kernels {

/// Uses of one expert that share a tile: `count` entries of the sorted list, from `first`.
struct Batch {
  int expert;
  int first;
  int count;
  int part = 0;  ///< its place among the expert's batches, which follow each other
  int parts = 1;
};

struct Batches {
  Index count;  ///< an upper bound, since only the device knows the ids; the last are empty
  Scratch<int> sorted_uses;
  Scratch<Batch> list;
};

/// An expert's batches are about equal, and all but its last are multiples of this.
constexpr int batch_granule = 16;

/// Puts `count` uses into batches of at most `batch_size`, a multiple of the granule.
Batches sort_by_expert(const Queue& queue, const Uses& uses, Index count, int batch_size);

/// The same, but it is left to the caller to fill the sorted list, from each expert's first place.
Batches plan_batches(const Queue& queue, const Uses& uses, Index count, int batch_size,
                     int* first_places);

/// The input of FP8 experts: rows of whole blocks of E4M3 values, each at its widened_place(), and
/// a scale for each block.
struct QuantizedInput {
  Operand x;
  Scratch<Bf16> values;
  Scratch<float> scales;
};

QuantizedInput quantize(const Queue& queue, const ProductInput& input);

}  // namespace step5::cuda::kernels
