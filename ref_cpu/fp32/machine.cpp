#include "ref_cpu/fp32/machine.hpp"

namespace step5::fp32 {

void Batch::close(Index outputs, Index depth, const Weights& w) {
  const Index first = products.empty() ? 0 : products.back().first_row + products.back().rows;
  products.push_back({first, static_cast<int>(std::ssize(x) - first), static_cast<int>(outputs),
                      static_cast<int>(depth), w});
}

Matrix read_operand(const ExpertStack& stack, Index matrix) {
  const Index rows = stack.values.spec.shape.end()[-2];
  Matrix stored = stack.values.read(matrix * rows, rows);
  if (stored.type == DType::f32 || stored.type == DType::bf16 || stored.type == DType::e4m3) {
    return stored;
  }
  return make_matrix(DType::f32, stored.floats(), stored.columns);
}

}  // namespace step5::fp32
