// The vision tower's ops, and those that only rearrange values.
#include "ref_cpu/base/error.hpp"
#include "ref_cuda/engine/device_ops.hpp"

namespace step5::cuda {
namespace {

void require_on_grid(const Tensor& x, Index grid) {
  if (x.places.last() < grid * grid) return;
  throw InputError("an input has the patch {}, expected at most {}", x.places.last(),
                   grid * grid - 1);
}

}  // namespace

Tensor DeviceOps::operator()(const Join& op, const Tensor& a, const Tensor& b) {
  Tensor y = result_for(a, 2 * op.width);
  for (const auto& [half, first] : {std::pair(&a, Index{0}), std::pair(&b, op.width)}) {
    require_shape(*half, y.rows(), op.width);
    kernels::copy_columns(queue(), half->floats(), y.rows(), op.width, 0, op.width,
                          y.bf16() + first, y.width);
  }
  return y;
}

Tensor DeviceOps::operator()(const Columns& op, const Tensor& x) {
  Tensor y = result_for(x, RowLayout{op.shape}.width());
  require_shape(x, x.rows(), std::max(x.width, op.first + y.width));
  kernels::copy_columns(queue(), x.floats(), x.rows(), x.width, op.first, y.width, y.bf16(),
                        y.width);
  return y;
}

Tensor DeviceOps::operator()(const Windows& op, const Tensor& x) {
  const Positions given = x.places.on_host();
  const Positions windows = op.centred_in(given);
  std::vector<int> rows;
  for (const Index window : windows) {
    for (Index cell = 0; cell < Windows::cells; ++cell) {
      const Index source = op.source(window, cell);
      if (source >= 0 && !std::ranges::binary_search(given, source))
        throw InputError("an input lacks the patch {}, expected all of each window", source);
      rows.push_back(source < 0 ? -1 : static_cast<int>(x.places.row_of(source)));
    }
  }
  Tensor y = allocate(stream_, Places(stream_, windows), x.width * Windows::cells, DType::bf16);
  kernels::gather_windows(queue(), x.bf16(), stream_.upload<int>(rows).as<int>(), y.rows(), x.width,
                          y.bf16());
  return y;
}

Tensor DeviceOps::operator()(const BiasedLinear& op, const Tensor& x) {
  require_shape(x, x.rows(), op.weight.spec.columns());
  Tensor y = result_for(x, op.weight.spec.rows());
  kernels::Projection projection{weights_.matrix(op.weight), y.bf16()};
  projection.weights.bias = weights_.floats(op.bias);
  project(x, {&projection, 1});
  return y;
}

Tensor DeviceOps::operator()(const AddPositions& op, const Tensor& x) {
  require_shape(x, x.rows(), op.table.spec.columns());
  require_on_grid(x, op.grid);
  Tensor y = result_for(x, x.width);
  kernels::add_positions(queue(), x.bf16(), x.places.on_device(), x.width, op.grid,
                         weights_.floats(op.table), op.table_grid, y.bf16());
  return y;
}

Tensor DeviceOps::operator()(const GridRope& op, const Tensor& x) {
  require_shape(x, x.rows(), x.width / op.dim * op.dim);
  require_on_grid(x, op.grid);
  Tensor y = result_for(x, x.width);
  kernels::rotate_on_grid(queue(), x.bf16(), x.places.on_device(), x.width, op.grid,
                          rotations_.on_grid(op.dim, op.grid, op.theta), op.dim, y.bf16());
  return y;
}

Tensor DeviceOps::operator()(const TileAttention& op, const Tensor& q, const Tensor& keys,
                             const Tensor& values) {
  require_shape(q, q.rows(), op.heads.count * op.heads.dim);
  require_shape(keys, op.patches, q.width);
  require_shape(values, op.patches, q.width);
  const PaddedRows query_rows = operand(q, op.heads.dim);
  const PaddedRows key_rows = operand(keys, op.heads.dim);
  const PaddedRows value_rows = operand(values, op.heads.dim);
  Tensor y = result_for(q, q.width);
  kernels::attend_to_tile(queue(),
                          {.heads = op.heads,
                           .rows = q.places.on_device(),
                           .queries = query_rows,
                           .keys = key_rows,
                           .values = value_rows,
                           .key_count = op.patches},
                          y.bf16());
  return y;
}

Tensor DeviceOps::operator()(const LayerScale& op, const Tensor& x) {
  require_shape(x, x.rows(), op.weight.spec.elements());
  Tensor y = result_for(x, x.width);
  kernels::scale_columns(queue(), x.bf16(), weights_.floats(op.weight), x.rows(), x.width,
                         y.bf16());
  return y;
}

Tensor DeviceOps::operator()(const NarrowAdd& /*op*/, const Tensor& a, const Tensor& b) {
  require_shape(b, a.rows(), a.width);
  Tensor y = result_for(a, a.width);
  kernels::add_narrowly(queue(), a.bf16(), b.bf16(), y.elements(), y.bf16());
  return y;
}

Tensor DeviceOps::operator()(const QuickGelu& /*op*/, const Tensor& x) {
  Tensor y = result_for(x, x.width);
  kernels::quick_gelu(queue(), x.bf16(), y.elements(), y.bf16());
  return y;
}

}  // namespace step5::cuda
