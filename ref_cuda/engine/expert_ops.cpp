// The mixture of experts. The host never learns which experts were chosen.
#include "ref_cuda/engine/device_ops.hpp"

namespace step5::cuda {

Tensor DeviceOps::operator()(const RouterLogits& op, const Tensor& x) {
  require_shape(x, x.rows(), op.weight.spec.columns());
  Tensor y = result_for(x, op.weight.spec.rows(), DType::f32);
  const PaddedRows input = operand(x, op.weight.spec.columns());
  kernels::router_logits(queue(), {weights_.matrix(op.weight), input, x.rows(), x.width, y.width},
                         y.f32());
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

  PaddedRows input;
  Memory input_scales;
  if (op.stack.is_fp8()) {
    const Index rows = uses / uses_per_input;
    const Index blocks = ceil_div(inputs, fp8_block);
    input.pitch = blocks * fp8_block * size_of(DType::bf16);
    input.memory = stream_.allocate(rows * input.pitch);
    input_scales = stream_.allocate(rows * blocks * size_of(DType::f32));
    kernels::quantize(queue(), x.bf16(), rows, inputs, input.memory.as<Bf16>(),
                      input_scales.as<float>());
  } else {
    input = operand(x, inputs);
  }

  const ResidentWeights::Stack stack = weights_.stack(op.stack);
  const Memory sorted_uses = stream_.allocate(uses * sizeof(int));
  const Memory batches = stream_.allocate(uses * sizeof(kernels::Batch));
  Tensor y = result_for(x, ids.width * op.stack.outputs());
  kernels::expert_linear(queue(),
                         {stack.values, input, uses, inputs, op.stack.outputs(),
                          weights_.global_scales(op.stack.values)},
                         {.count = op.stack.values.spec.shape[0],
                          .ids = ids.i32(),
                          .uses_per_input = static_cast<int>(uses_per_input),
                          .weight_scales = stack.scales,
                          .input_scales = input_scales.as<float>(),
                          .sorted_uses = sorted_uses.as<int>(),
                          .batches = batches.as<kernels::Batch>()},
                         y.bf16());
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
