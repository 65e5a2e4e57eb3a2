// The mixture of experts. The host learns which experts were chosen only if it has to fetch them.
#include "ref_cpu/base/error.hpp"
#include "ref_cuda/engine/device_ops.hpp"

namespace step5::cuda {
namespace {

kernels::Matrices with_scales(kernels::Matrices matrices, const float* scales) {
  matrices.scales = scales;
  return matrices;
}

}  // namespace

Tensor DeviceOps::operator()(const RouterLogits& op, const Tensor& x) {
  require_shape(x, x.rows(), op.weight.spec.columns());
  Tensor y = result_for(x, op.weight.spec.rows(), DType::f32);
  const PaddedRows input = operand(x, op.weight.spec.columns());
  kernels::router_logits(queue(), {input, x.rows(), x.width}, weights_.matrix(op.weight), y.f32());
  return y;
}

std::pair<Tensor, Tensor> DeviceOps::route(const TopExperts& op, float scale,
                                           const Tensor& logits) {
  require_shape(logits, logits.rows(), op.bias.spec.elements());
  const Tensor ids = result_for(logits, op.slots, DType::i32);
  const Tensor shares = result_for(logits, op.slots, DType::f32);
  kernels::top_experts(queue(),
                       {logits.f32(), weights_.floats(op.bias), logits.width, op.slots, scale},
                       logits.places.on_device(), watch_.arm(), ids.i32(), shares.f32());
  return {ids, shares};
}

Tensor DeviceOps::operator()(const TopExperts& op, const Tensor& logits) {
  return route(op, 1, logits).first;
}

Tensor DeviceOps::operator()(const RouterWeights& op, const Tensor& logits, const Tensor& ids) {
  require_shape(logits, ids.rows(), op.bias.spec.elements());
  Tensor y = result_for(ids, ids.width, DType::f32);
  kernels::router_weights(
      queue(), {logits.f32(), weights_.floats(op.bias), logits.width, ids.width, op.scale},
      ids.i32(), ids.rows(), y.f32());
  return y;
}

void DeviceOps::stream_experts(std::span<const ExpertStack> stacks, CacheLimits limits,
                               Transfer transfer) {
  expert_cache_.reset();
  if (!stacks.empty()) expert_cache_.emplace(stream_, staging_, stacks, limits, transfer, traffic_);
}

void DeviceOps::resize_expert_cache(CacheLimits limits) {
  if (expert_cache_) expert_cache_->resize(limits);
}

void DeviceOps::unload() {
  expert_cache_.reset();
  weights_.clear();
}

const std::vector<int>& DeviceOps::experts_among(const Tensor& ids) {
  if (ids.memory.as() == known_ids_.as()) return known_experts_;
  known_ids_ = {};
  if (ids.elements() > ids_capacity_) {
    ids_on_host_ = stream_.allocate_on_host(ids.elements() * size_of(DType::i32));
    ids_capacity_ = ids.elements();
  }
  stream_.copy(ids_on_host_, ids.typed(DType::i32), ids.elements() * size_of(DType::i32));
  stream_.wait();
  known_experts_.assign(ids_on_host_.as<int>(), ids_on_host_.as<int>() + ids.elements());
  std::ranges::sort(known_experts_);
  known_experts_.erase(std::unique(known_experts_.begin(), known_experts_.end()),
                       known_experts_.end());
  known_ids_ = ids.memory;
  return known_experts_;
}

void DeviceOps::multiply_experts(const ExpertStack& stack, const Tensor& x, const Tensor& ids,
                                 std::span<const kernels::Projection> projections) {
  const Index inputs = stack.inputs();
  const Index per_input = x.width == inputs ? ids.width : 1;
  require_shape(x, ids.rows(), ids.width / per_input * inputs);
  const PaddedRows input = operand(x, inputs);
  kernels::expert_linear(queue(), {input, ids.elements() / per_input, inputs},
                         {stack.values.spec.shape[0], ids.i32(), static_cast<int>(per_input)},
                         projections);
}

Tensor DeviceOps::operator()(const ExpertLinear& op, const Tensor& x, const Tensor& ids) {
  Tensor y = result_for(x, ids.width * op.stack.outputs());
  if (ids.rows() == 0) return y;
  const auto multiply = [&](const kernels::Matrices& weights) {
    multiply_experts(op.stack, x, ids, std::array{kernels::Projection{weights, y.bf16()}});
  };
  if (!expert_cache_) {
    multiply(weights_.stack(op.stack));
    return y;
  }
  const float* scales = weights_.scales(op.stack);
  const auto multiply_wave = [&](std::span<const kernels::Matrices> wave) {
    multiply(with_scales(wave.front(), scales));
  };
  SideWork none;
  expert_cache_->for_each_wave(std::array{&op.stack}, experts_among(ids), multiply_wave, none);
  return y;
}

std::optional<Tensor> DeviceOps::shared_with_host(const cpu::ExpertMlp& mlp, const Tensor& x,
                                                  const Tensor& ids) {
  const std::array stacks{&mlp.gate, &mlp.up, &mlp.down};
  if (!expert_cache_ || ids.rows() != 1 || !std::ranges::all_of(stacks, &ExpertStack::is_nvfp4) ||
      !expert_cache_->can_serve(stacks)) {
    return std::nullopt;
  }
  require_shape(x, 1, mlp.gate.inputs());
  const Tensor gate = result_for(x, ids.width * mlp.gate.outputs());
  const Tensor up = result_for(x, gate.width);
  const Tensor y = result_for(x, ids.width * mlp.down.outputs());
  try {
    const std::array scales{weights_.scales(mlp.gate), weights_.scales(mlp.up),
                            weights_.scales(mlp.down)};
    host_share_.run_row(
        *expert_cache_, mlp, x, ids, y, [&](std::span<const kernels::Matrices> wave) {
          const auto project = [&](Index which, const Tensor& from, const Tensor& to) {
            multiply_experts(*stacks.at(which), from, ids,
                             std::array{kernels::Projection{
                                 with_scales(wave[which], scales.at(which)), to.bf16()}});
          };
          // The activation reads the slots of other waves, and of the host, too.
          stream_.fill(gate.memory, 0, gate.row_bytes());
          stream_.fill(up.memory, 0, up.row_bytes());
          project(0, x, gate);
          project(1, x, up);
          project(2, (*this)(mlp.activation, gate, up), y);
        });
  } catch (const InputError&) {
    return std::nullopt;  // op by op, the error names its tap
  }
  return y;
}

std::optional<std::pair<Tensor, Tensor>> DeviceOps::paired(const ExpertLinear& first,
                                                           const ExpertLinear& second,
                                                           const Tensor& x, const Tensor& ids) {
  if (expert_cache_ || first.stack.is_fp8() != second.stack.is_fp8() ||
      first.stack.is_nvfp4() != second.stack.is_nvfp4()) {
    return std::nullopt;
  }
  const Index width = ids.width * first.stack.outputs();
  const std::pair results{result_for(x, width), result_for(x, width)};
  multiply_experts(
      first.stack, x, ids,
      std::array{kernels::Projection{weights_.stack(first.stack), results.first.bf16()},
                 kernels::Projection{weights_.stack(second.stack), results.second.bf16()}});
  return results;
}

Tensor DeviceOps::operator()(const RoutedSum& /*op*/, const Tensor& outputs,
                             const Tensor& weights) {
  Tensor y = result_for(outputs, outputs.width / weights.width);
  require_shape(outputs, weights.rows(), weights.width * y.width);
  const kernels::RowSum sum{
      .routed = {outputs.bf16(), weights.f32(), static_cast<int>(weights.width)}};
  kernels::sum_rows(queue(), sum, y.rows(), y.width, nullptr, {}, y.bf16());
  return y;
}

}  // namespace step5::cuda
