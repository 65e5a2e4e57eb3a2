// The peer for CPU products. It is built with AVX2 on x86, and called only where that can run.
#include <Eigen/Core>

#include "ref_cpu/base/index.hpp"

namespace step5::bench {

void eigen_product(const float* x, const float* w, float* y, Index rows, Index outputs,
                   Index inputs) {
  using RowMajor = Eigen::Matrix<float, Eigen::Dynamic, Eigen::Dynamic, Eigen::RowMajor>;
  Eigen::Map<RowMajor>(y, rows, outputs).noalias() =
      Eigen::Map<const RowMajor>(x, rows, inputs) *
      Eigen::Map<const RowMajor>(w, outputs, inputs).transpose();
}

}  // namespace step5::bench
