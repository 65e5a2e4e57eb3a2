#pragma once

#include "ref_cuda/memory/tensor.hpp"

namespace step5::cuda {

/// A cache of consecutive rows that grows at its end and forgets at its start.
class History {
 public:
  const Tensor& rows() const { return rows_; }

  /// Forgets the rows before `earliest`, and adds rows that follow the present ones.
  void append(const Stream& stream, const Tensor& latest, Index earliest = 0);

 private:
  Tensor rows_;
  Index spare_rows_ = 0;  // allocated after the last one
};

}  // namespace step5::cuda
