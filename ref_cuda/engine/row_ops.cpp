// The ops that work on each row by itself, outside the mixture of experts.
#include "ref_cpu/base/error.hpp"
#include "ref_cuda/engine/device_ops.hpp"

namespace step5::cuda {

void require_shape(const Tensor& x, Index rows, Index width) {
  if (x.rows() == rows && (x.width == width || rows == 0)) return;
  throw InputError("an input has {} rows of {}, expected {} rows of {}", x.rows(), x.width, rows,
                   width);
}

Tensor DeviceOps::operator()(const Embed& op, const Tensor& tokens) {
  require_shape(tokens, tokens.rows(), 1);
  Tensor y = result_for(tokens, op.table.spec.columns());
  kernels::embed(queue(), weights_.matrix(op.table).values, tokens.i32(), y.rows(), y.width,
                 y.bf16());
  return y;
}

Tensor DeviceOps::rms_norm(const RmsNorm& op, const Tensor& x, bool round_input) {
  require_shape(x, x.rows(), op.weight.spec.elements());
  Tensor y = result_for(x, x.width);
  kernels::rms_norm(queue(), {weights_.floats(op.weight), nullptr, x.width, op.eps}, x.floats(),
                    round_input, x.rows(), y.bf16());
  return y;
}

Tensor DeviceOps::operator()(const RmsNorm& op, const Tensor& x) { return rms_norm(op, x, false); }

Tensor DeviceOps::operator()(const FinalNorm& op, const Tensor& x) {
  return rms_norm(op.norm, x, true);
}

Tensor DeviceOps::norm_rope(kernels::Norm norm, Rope rope, const Tensor& x) {
  const Index heads = x.width / norm.width;
  require_shape(x, x.rows(), heads * norm.width);
  const Memory rotations = rotations_.at(rope, x.places);
  Tensor y = result_for(x, x.width);
  kernels::norm_rope(queue(), norm, rotations.as<Rotation>(), rope.span / 2, x.bf16(), x.rows(),
                     heads, y.bf16());
  return y;
}

Tensor DeviceOps::operator()(const NormRope& op, const Tensor& x) {
  const Weight& weight = op.norm.weight;
  return norm_rope({weights_.floats(weight), nullptr, weight.spec.elements(), op.norm.eps}, op.rope,
                   x);
}

Tensor DeviceOps::operator()(const LayerNormRope& op, const Tensor& x) {
  return norm_rope(
      {weights_.floats(op.weight), weights_.floats(op.bias), op.weight.spec.elements(), op.eps},
      op.rope, x);
}

Tensor DeviceOps::operator()(const Linear& op, const Tensor& x) {
  require_shape(x, x.rows(), op.weight.spec.columns());
  Tensor y = result_for(x, op.weight.spec.rows());
  const PaddedRows input = operand(x, op.weight.spec.columns());
  const kernels::Projection projection{weights_.matrix(op.weight), y.bf16()};
  kernels::linear(queue(), {input, x.rows(), x.width}, {&projection, 1});
  return y;
}

Tensor DeviceOps::operator()(const ScaledLinear& op, const Tensor& x) {
  const Tensor product = (*this)(op.linear, x);
  Tensor y = result_for(x, product.width, DType::f32);
  kernels::scale(queue(), product.bf16(), op.scale, y.elements(), y.f32());
  return y;
}

Tensor DeviceOps::operator()(const HeadGate& /*op*/, const Tensor& heads, const Tensor& gates) {
  const Index dim = heads.width / gates.width;
  require_shape(heads, gates.rows(), gates.width * dim);
  Tensor y = result_for(heads, heads.width);
  kernels::gate_heads(queue(), heads.bf16(), gates.bf16(), gates.elements(), dim, y.bf16());
  return y;
}

Tensor DeviceOps::operator()(const Add& /*op*/, const Tensor& a, const Tensor& b) {
  require_shape(b, a.rows(), a.width);
  Tensor y = result_for(a, a.width, DType::f32);
  kernels::add(queue(), a.floats(), b.floats(), y.elements(), y.f32());
  return y;
}

Tensor DeviceOps::operator()(const SwiGlu& op, const Tensor& gate, const Tensor& up) {
  require_shape(up, gate.rows(), gate.width);
  Tensor y = result_for(gate, gate.width);
  kernels::swiglu(queue(), gate.bf16(), up.bf16(), op.limit, y.elements(), y.bf16());
  return y;
}

}  // namespace step5::cuda
