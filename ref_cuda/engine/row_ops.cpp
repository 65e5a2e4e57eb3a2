// The ops that work on each row by itself, outside the mixture of experts.
#include "ref_cpu/base/error.hpp"
#include "ref_cpu/vector/cpu.hpp"
#include "ref_cuda/engine/device_ops.hpp"

namespace step5::cuda {

void require_shape(const Tensor& x, Index rows, Index width) {
  if (x.rows() == rows && (x.width == width || rows == 0)) return;
  throw InputError("an input has {} rows of {}, expected {} rows of {}", x.rows(), x.width, rows,
                   width);
}

Tensor DeviceOps::on_host(const Op& op, std::span<const Tensor* const> inputs, DType result_type) {
  std::vector<Rows> rows(inputs.size());
  Inputs operands;
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    rows[i] = download(stream_, *inputs[i]);
    operands.push_back(&rows[i]);
  }
  return upload(stream_, cpu::evaluator()(op, operands),
                result_type == DType::e4m3 ? DType::bf16 : result_type);
}

Tensor DeviceOps::operator()(const Embed& op, const Tensor& tokens) {
  require_shape(tokens, tokens.rows(), 1);
  Tensor y = result_for(tokens, op.table.spec.columns());
  if (op.ahead != 0) y.places = Places(stream_, shifted(tokens.places.on_host(), -op.ahead));
  kernels::embed(queue(), weights_.matrix(op.table).values, tokens.i32(), y.rows(), y.width,
                 y.bf16());
  return y;
}

void DeviceOps::splice(const Rows& images, const Embed& op, const Tensor& embedded) {
  if (images.size() == 0) return;
  const Positions tokens = shifted(embedded.places.on_host(), op.ahead);
  for (const Index position : shared(tokens, images.positions())) {
    const std::vector<Bf16> row(images.at(position).begin(), images.at(position).end());
    const Index offset = embedded.places.row_of(position - op.ahead) * embedded.row_bytes();
    stream_.write(embedded.memory.from(offset), std::as_bytes(std::span(row)));
  }
}

kernels::RowNorm DeviceOps::prepare(const RmsNorm& op, bool round_input) {
  return {weights_.floats(op.weight), op.eps, round_input};
}

Tensor DeviceOps::rms_norm(const RmsNorm& op, const Tensor& x, bool round_input) {
  require_shape(x, x.rows(), op.weight.spec.elements());
  Tensor y = result_for(x, x.width);
  kernels::sum_rows(queue(), {x.floats()}, x.rows(), x.width, nullptr, prepare(op, round_input),
                    y.bf16());
  return y;
}

Tensor DeviceOps::operator()(const RmsNorm& op, const Tensor& x) { return rms_norm(op, x, false); }

Tensor DeviceOps::operator()(const FinalNorm& op, const Tensor& x) {
  return rms_norm(op.norm, x, true);
}

DeviceOps::PreparedNorm DeviceOps::prepare(kernels::HeadNorm norm, Rope rope, const Tensor& x,
                                           const Tensor& y) {
  norm.heads = static_cast<int>(x.width / norm.width);
  require_shape(x, x.rows(), Index{norm.heads} * norm.width);
  const Memory rotations = rope.span > 0 ? rotations_.at(rope, x.places) : Memory();
  norm.pairs = static_cast<int>(rope.span / 2);
  norm.rotations = rotations.as<Rotation>();
  norm.x = x.bf16();
  norm.y = y.bf16();
  return {norm, rotations};
}

DeviceOps::PreparedNorm DeviceOps::prepare(const NormRope& op, const Tensor& x, const Tensor& y) {
  const auto& [weight, eps] = op.norm;
  return prepare({weights_.floats(weight), nullptr, eps, static_cast<int>(weight.spec.elements())},
                 op.rope, x, y);
}

DeviceOps::PreparedNorm DeviceOps::prepare(const LayerNormRope& op, const Tensor& x,
                                           const Tensor& y) {
  return prepare({weights_.floats(op.weight), weights_.floats(op.bias), op.eps,
                  static_cast<int>(op.weight.spec.elements())},
                 op.rope, x, y);
}

void DeviceOps::norm_rope(std::span<const PreparedNorm> norms, Index rows) {
  std::array<kernels::HeadNorm, kernels::most_head_norms> list{};
  for (std::size_t i = 0; i < norms.size(); ++i) list.at(i) = norms[i].norm;
  kernels::norm_rope(queue(), std::span(list).first(norms.size()), rows);
}

template <class AnyNormRope>
Tensor DeviceOps::norm_rope_alone(const AnyNormRope& op, const Tensor& x) {
  Tensor y = result_for(x, x.width);
  if (x.rows() > 0) norm_rope(std::array{prepare(op, x, y)}, x.rows());
  return y;
}

Tensor DeviceOps::operator()(const NormRope& op, const Tensor& x) { return norm_rope_alone(op, x); }

Tensor DeviceOps::operator()(const LayerNormRope& op, const Tensor& x) {
  return norm_rope_alone(op, x);
}

void DeviceOps::project(const Tensor& x, std::span<kernels::Projection> projections) {
  if (x.rows() == 0) return;
  const PaddedRows input = operand(x, x.width);
  const auto packed = std::stable_partition(
      projections.begin(), projections.end(),
      [](const kernels::Projection& p) { return p.weights.format == kernels::WeightFormat::bf16; });
  for (const auto alike :
       {std::span(projections.begin(), packed), std::span(packed, projections.end())}) {
    if (!alike.empty()) kernels::linear(queue(), {input, x.rows(), x.width}, alike);
  }
}

Tensor DeviceOps::operator()(const Linear& op, const Tensor& x) {
  require_shape(x, x.rows(), op.weight.spec.columns());
  Tensor y = result_for(x, op.weight.spec.rows());
  kernels::Projection projection{weights_.matrix(op.weight), y.bf16()};
  project(x, {&projection, 1});
  return y;
}

Tensor DeviceOps::scaled(const Tensor& x, float scale) {
  Tensor y = result_for(x, x.width, DType::f32);
  kernels::scale(queue(), x.bf16(), scale, y.elements(), y.f32());
  return y;
}

Tensor DeviceOps::operator()(const ScaledLinear& op, const Tensor& x) {
  return scaled((*this)(op.linear, x), op.scale);
}

Tensor DeviceOps::operator()(const HeadGate& /*op*/, const Tensor& heads, const Tensor& gates) {
  const Index dim = heads.width / gates.width;
  require_shape(heads, gates.rows(), gates.width * dim);
  Tensor y = result_for(heads, heads.width);
  kernels::gate_heads(queue(), heads.bf16(), gates.bf16(), gates.elements(), dim, y.bf16());
  return y;
}

std::pair<Tensor, Tensor> DeviceOps::add(const Sum& sum, kernels::RowNorm norm) {
  const Tensor& x = *sum.residual;
  require_shape(*sum.update, x.rows(), x.width);
  kernels::RowSum terms{x.floats(), sum.update->floats()};
  if (sum.expert_outputs != nullptr) {
    terms.routed = {sum.expert_outputs->bf16(), sum.expert_weights->f32(),
                    static_cast<int>(sum.expert_weights->width)};
  }
  const Tensor total = result_for(x, x.width, DType::f32);
  const Tensor normed = norm.weight != nullptr ? result_for(x, x.width) : Tensor{};
  kernels::sum_rows(queue(), terms, x.rows(), x.width, total.f32(), norm, normed.bf16());
  return {total, normed};
}

Tensor DeviceOps::operator()(const Add& /*op*/, const Tensor& a, const Tensor& b) {
  return add({&a, &b}, {}).first;
}

Tensor DeviceOps::operator()(const SwiGlu& op, const Tensor& gate, const Tensor& up) {
  require_shape(up, gate.rows(), gate.width);
  Tensor y = result_for(gate, gate.width);
  kernels::swiglu(queue(), gate.bf16(), up.bf16(), op.limit, y.elements(), y.bf16());
  return y;
}

}  // namespace step5::cuda
