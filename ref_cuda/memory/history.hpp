#pragma once

#include "ref_cuda/memory/tensor.hpp"

namespace step5::cuda {

/// A cache of consecutive rows that grows at its end and forgets at its start. Kernels read the
/// rows as one piece, so where a ring would wrap around, the rows that are still needed are moved.
class History {
 public:
  struct Keeping {
    Index earliest = 0;       ///< rows before this position are forgotten
    Index expected_rows = 0;  ///< the room to make when it is full, if it never forgets
    bool on_host = false;     ///< in pinned memory, which kernels can read too
  };

  /// Beyond those that are needed, where none are expected.
  static constexpr Index spare_rows = 256;

  const Tensor& rows() const { return rows_; }
  bool on_host() const { return on_host_; }

  /// Adds rows that follow the present ones, and returns them for the caller to write.
  Tensor extend(const Stream& stream, const Places& places, Index width, DType type,
                Keeping keeping);
  void append(const Stream& stream, const Tensor& latest, Keeping keeping);
  void drop_from(Index position);
  /// Gives a copied history memory of its own.
  void unshare(const Stream& stream);

 private:
  Tensor rows_;
  Index spare_rows_ = 0;  // allocated after the last one
  bool on_host_ = false;
};

}  // namespace step5::cuda
