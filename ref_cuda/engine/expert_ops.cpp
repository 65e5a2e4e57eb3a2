// The mixture of experts. The host never learns which experts were chosen.
#include "ref_cuda/engine/device_ops.hpp"

namespace step5::cuda {

Tensor DeviceOps::operator()(const RouterLogits& op, const Tensor& x) {
  require_shape(x, x.rows(), op.weight.spec.columns());
  Tensor y = result_for(x, op.weight.spec.rows(), DType::f32);
  const PaddedRows input = operand(x, op.weight.spec.columns());
  kernels::router_logits(queue(), {input, x.rows(), x.width}, weights_.matrix(op.weight), y.f32());
  return y;
}

Tensor DeviceOps::operator()(const TopExperts& op, const Tensor& logits) {
  require_shape(logits, logits.rows(), op.bias.spec.elements());
  Tensor ids = result_for(logits, op.slots, DType::i32);
  kernels::top_experts(queue(), {logits.f32(), weights_.floats(op.bias), logits.width, op.slots},
                       logits.places.on_device(), watch_.arm(), ids.i32());
  return ids;
}

Tensor DeviceOps::operator()(const RouterWeights& op, const Tensor& logits, const Tensor& ids) {
  require_shape(logits, ids.rows(), op.bias.spec.elements());
  Tensor y = result_for(ids, ids.width, DType::f32);
  kernels::router_weights(queue(),
                          {logits.f32(), weights_.floats(op.bias), logits.width, ids.width},
                          ids.i32(), op.scale, ids.rows(), y.f32());
  return y;
}

Tensor DeviceOps::operator()(const ExpertLinear& op, const Tensor& x, const Tensor& ids) {
  const Index inputs = op.stack.inputs();
  const Index uses = ids.elements();
  const Index uses_per_input = x.width == inputs ? ids.width : 1;
  require_shape(x, ids.rows(), ids.width / uses_per_input * inputs);

  const PaddedRows input = operand(x, inputs);
  Tensor y = result_for(x, ids.width * op.stack.outputs());
  const kernels::Projection projection{weights_.stack(op.stack), y.bf16()};
  kernels::expert_linear(
      queue(), {input, uses / uses_per_input, inputs},
      {op.stack.values.spec.shape[0], ids.i32(), static_cast<int>(uses_per_input)},
      {&projection, 1});
  return y;
}

Tensor DeviceOps::operator()(const RoutedSum& /*op*/, const Tensor& outputs,
                             const Tensor& weights) {
  Tensor y = result_for(outputs, outputs.width / weights.width);
  require_shape(outputs, weights.rows(), weights.width * y.width);
  kernels::routed_sum(queue(), outputs.bf16(), weights.f32(), y.rows(), weights.width, y.width,
                      y.bf16());
  return y;
}

}  // namespace step5::cuda
