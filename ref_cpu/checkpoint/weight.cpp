#include "ref_cpu/checkpoint/weight.hpp"

#include <algorithm>

#include "ref_cpu/base/error.hpp"
#include "ref_cpu/base/parallel.hpp"
#include "ref_cpu/formats/numbers.hpp"
#include "ref_cpu/formats/nvfp4.hpp"

namespace step5 {
namespace {

constexpr Index widened_task_rows = 64;

Matrix f32_matrix(std::vector<float> values, Index columns) {
  const auto kept = std::make_shared<std::vector<float>>(std::move(values));
  return {DType::f32, std::ssize(*kept) / columns, columns,
          reinterpret_cast<const std::byte*>(kept->data()), kept};
}

const std::uint8_t* codes_of(const Matrix& matrix, Index row) {
  return reinterpret_cast<const std::uint8_t*>(matrix.row_bytes(row));
}

Matrix read_nvfp4(const Weight& weight, Index first_row, Index rows) {
  const Nvfp4Tensors stored = nvfp4_tensors(weight.spec);
  const Matrix codes = weight.source->read(stored.codes, first_row, rows);
  const Matrix scales = weight.source->read(stored.block_scales, first_row, rows);
  const Index columns = weight.spec.columns();
  const std::shared_ptr widened = std::make_unique_for_overwrite<std::uint16_t[]>(rows * columns);
  parallel_for(ceil_div(rows, widened_task_rows), [&](Index task) {
    const Index first = task * widened_task_rows;
    const Index end = std::min(first + widened_task_rows, rows);
    const std::span blocks(codes_of(scales, first), codes_of(scales, end));
    const auto nan = std::ranges::find(blocks, 0x7F, [](std::uint8_t s) { return s & 0x7F; });
    if (nan != blocks.end()) {
      throw InputError("tensor {} has NaN in row {}, expected finite scales",
                       stored.block_scales.name,
                       first_row + first + (nan - blocks.begin()) / scales.columns);
    }
    widen_nvfp4(codes_of(codes, first), blocks, &widened[first * columns]);
  });
  return {DType::bf16, rows, columns, reinterpret_cast<const std::byte*>(widened.get()), widened};
}

}  // namespace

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

Matrix dot16_operand(Matrix matrix) {
  if (matrix.type == DType::bf16 || matrix.type == DType::e4m3) return matrix;
  return make_matrix(DType::bf16, matrix.floats(), matrix.columns);
}

Nvfp4Tensors nvfp4_tensors(const TensorSpec& logical) {
  Nvfp4Tensors stored{
      {logical.name, DType::u8, logical.shape},
      {logical.name + "_scale", DType::e4m3, logical.shape},
      {logical.name + "_scale_2", DType::f32, {logical.shape.begin(), logical.shape.end() - 2}}};
  stored.codes.shape.back() /= 2;
  stored.block_scales.shape.back() /= nvfp4_block;
  return stored;
}

Matrix Weight::read(Index first_row, Index rows) const {
  if (nvfp4) return read_nvfp4(*this, first_row, rows);
  if (!kernel.empty()) {
    const Index each = spec.columns() / kernel.back();
    const Matrix flat = source->read({spec.name, spec.type, kernel}, first_row * each, rows * each);
    return {flat.type, rows, spec.columns(), flat.data, flat.owner};
  }
  Matrix stored = source->read(spec, first_row, rows);
  if (!narrowed) return stored;
  return make_matrix(DType::bf16, stored.floats(), stored.columns);
}

float Weight::global_scale(Index matrix) const {
  if (!nvfp4) return 1.0F;
  const TensorSpec scales = nvfp4_tensors(spec).global_scales;
  const float scale = source->read(scales, 0, 1).floats().at(matrix);
  if (is_finite(scale) && scale >= 0) return scale;
  throw InputError("tensor {} has {} at element {}, expected a finite scale that is not negative",
                   scales.name, scale, matrix);
}

Matrix Weight::dequantized(Index first_row, Index rows) const {
  std::vector<float> values = read(first_row, rows).floats();
  const Index columns = spec.columns();
  for (Index row = 0; nvfp4 && row < rows;) {
    const Index outputs = spec.shape.end()[-2];
    const Index matrix = (first_row + row) / outputs;
    const Index end = std::min((matrix + 1) * outputs - first_row, rows);
    const float g = global_scale(matrix);
    for (Index i = row * columns; i < end * columns; ++i) values[i] *= g;
    row = end;
  }
  return f32_matrix(std::move(values), columns);
}

Weight bf(Weight weight) {
  weight.narrowed = true;
  return weight;
}

std::vector<float> ExpertStack::scales_of(Index expert) const {
  const Index rows = scales.spec.shape[1];
  return scales.read(expert * rows, rows).floats();
}

Matrix ExpertStack::dequantized(Index expert) const {
  if (!is_fp8()) return values.dequantized(expert * outputs(), outputs());
  std::vector<float> result = values_of(expert).floats();
  const std::vector<float> block_scales = scales_of(expert);
  const Index columns = inputs();
  const Index blocks = ceil_div(columns, fp8_block);
  for (Index n = 0; n < outputs(); ++n) {
    for (Index k = 0; k < columns; ++k) {
      result[n * columns + k] *= block_scales[n / fp8_block * blocks + k / fp8_block];
    }
  }
  return f32_matrix(std::move(result), columns);
}

}  // namespace step5
