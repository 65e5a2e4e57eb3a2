// How a weight lies on the device: as it is stored, with each row padded to whole chunks.
#pragma once

#include "ref_cpu/checkpoint/weight.hpp"
#include "ref_cuda/kernels/products/products.hpp"

namespace step5::cuda {

/// One stored tensor's share of a matrix.
struct Plane {
  Weight stored;
  DType type;  ///< on the device
  Index row_bytes;
  Index pitch;
  Index offset;  ///< from the matrix's start

  bool is_padded() const { return pitch != row_bytes; }
  /// An InputError if the source gives a type that `type` cannot hold.
  Matrix read(Index first_row, Index rows) const;
};

/// A matrix, or each of a stack's.
struct MatrixLayout {
  explicit MatrixLayout(const ExpertStack& weights);

  /// For `stored` matrices, `stride` bytes apart.
  kernels::Matrices at(const std::byte* first, Index stored, Index stride) const;

  Weight weight;
  kernels::WeightFormat format;
  Index outputs;
  Index count;
  std::vector<Plane> planes;  ///< the values, and for NVFP4 the block scales
  Index bytes = 0;            ///< of one matrix
};

/// Throws the CPU's InputError if a scale of this NVFP4 matrix is not finite.
void require_sound_scales(const MatrixLayout& layout, Index matrix);

/// Queues the work that puts one matrix at `to`: a synthetic one is drawn there, and any other is
/// copied from pageable memory.
void load_matrix(const Queue& queue, const MatrixLayout& layout, Index matrix, std::byte* to);

/// Whether load_matrix() draws it.
bool is_drawn(const MatrixLayout& layout);

/// What leaves the host for one matrix, without the padding.
Index copied_bytes(const MatrixLayout& layout);

}  // namespace step5::cuda
