// Eigen's FP64 product. The build compiles this file once for each instruction set, each time with
// Eigen in a namespace of its own, and names the result STEP5_GEMM.
#include <Eigen/Core>

#include "ref_cpu/base/index.hpp"

namespace step5::oracle {

void STEP5_GEMM(const double* a, const double* b, double* c, Index m, Index n, Index k) {
  using RowMajor = Eigen::Matrix<double, Eigen::Dynamic, Eigen::Dynamic, Eigen::RowMajor>;
  const Eigen::Map<const RowMajor> left(a, m, k);
  const Eigen::Map<const RowMajor> right(b, n, k);
  Eigen::Map<RowMajor> result(c, m, n);
  if (m > 4) {
    result.noalias() = left * right.transpose();
    return;
  }
  for (Index column = 0; column < n; ++column) {  // too few rows to repay repacking `right`
    for (Index row = 0; row < m; ++row) result(row, column) = left.row(row).dot(right.row(column));
  }
}

}  // namespace step5::oracle
