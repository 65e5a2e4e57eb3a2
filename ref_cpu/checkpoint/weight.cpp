#include "ref_cpu/checkpoint/weight.hpp"

namespace step5 {

std::vector<float> Matrix::row(Index row) const {
  std::vector<float> values(columns);
  decode_floats(type, row_bytes(row), values);
  return values;
}

std::vector<float> Matrix::floats() const {
  std::vector<float> values(rows * columns);
  decode_floats(type, data, values);
  return values;
}

Matrix make_matrix(DType type, std::span<const float> values, Index columns) {
  auto bytes = std::make_shared<std::vector<std::byte>>(values.size() * size_of(type));
  encode_floats(type, values, bytes->data());
  return {type, std::ssize(values) / columns, columns, bytes->data(), bytes};
}

Matrix Weight::read(Index first_row, Index rows) const {
  Matrix stored = source->read(spec, first_row, rows);
  if (!narrowed) return stored;
  return make_matrix(DType::bf16, stored.floats(), stored.columns);
}

Weight bf(Weight weight) {
  weight.narrowed = true;
  return weight;
}

std::vector<float> ExpertStack::scales_of(Index expert) const {
  const Index rows = scales.spec.shape[1];
  return scales.read(expert * rows, rows).floats();
}

}  // namespace step5
