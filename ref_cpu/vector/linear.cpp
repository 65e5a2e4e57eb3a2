#include "ref_cpu/base/parallel.hpp"
#include "ref_cpu/formats/numbers.hpp"
#include "ref_cpu/model/dispatch.hpp"
#include "ref_cpu/scalar/products.hpp"
#include "ref_cpu/vector/cpu.hpp"
#include "ref_cpu/vector/nvfp4_product.hpp"

namespace step5::cpu {
namespace {

void round_into(std::span<const float> sums, float global_scale, std::span<float> y) {
  std::ranges::transform(sums, y.begin(), [=](float sum) { return bf(sum * global_scale); });
}

void append(std::vector<float>& to, std::span<const float> values) {
  to.insert(to.end(), values.begin(), values.end());
}

}  // namespace

Rows VectorOps::operator()(const Linear& op, const Rows& x) const {
  if (op.weight.nvfp4 && x.size() == 1) {
    Rows y(x.positions(), op.weight.spec.rows());
    compute_all(std::array{Nvfp4Product(kernel, op.weight, 0, y[0])}, std::array{Nvfp4Input(x[0])});
    return y;
  }
  const Matrix w = dot16_operand(op.weight.read());
  Rows y(x.positions(), w.rows);
  round_into(multiply(kernel, PackedRows(x.values(), x.width()), w), op.weight.global_scale(),
             y.values());
  return y;
}

Rows VectorOps::operator()(const ScaledLinear& op, const Rows& x) const {
  Rows y = (*this)(op.linear, x);
  for (float& value : y.values()) value *= op.scale;
  return y;
}

Rows VectorOps::operator()(const BiasedLinear& op, const Rows& x) const {
  const Matrix w = dot16_operand(op.weight.read());
  const std::vector<float> bias = op.bias.floats();
  const std::vector<float> sums = multiply(kernel, PackedRows(x.values(), x.width()), w);
  Rows y(x.positions(), w.rows);
  for (Index row = 0; row < y.size(); ++row) {
    for (Index n = 0; n < w.rows; ++n) y[row][n] = bf(sums[row * w.rows + n] + bias[n]);
  }
  return y;
}

Rows VectorOps::operator()(const RouterLogits& op, const Rows& x) const {
  const Matrix w = dot16_operand(op.weight.read());
  const Index blocks = ceil_div(w.columns, fp8_block);
  const BlockScales ones{std::vector(x.size() * blocks, 1.0F),
                         std::vector(ceil_div(w.rows, fp8_block) * blocks, 1.0F)};
  Rows y(x.positions(), w.rows);
  std::ranges::copy(multiply(kernel, PackedRows(x.values(), x.width()), w, &ones),
                    y.values().begin());
  return y;
}

Rows VectorOps::operator()(const ExpertLinear& op, const Rows& x, const Rows& ids) const {
  const ExpertStack& stack = op.stack;
  Rows y(x.positions(), ids.width() * stack.outputs());
  if (stack.is_nvfp4() && x.size() == 1) {
    std::vector<Nvfp4Product> products;
    products.reserve(ids.width());
    for (Index slot = 0; slot < ids.width(); ++slot) {
      products.emplace_back(kernel, stack.values, static_cast<Index>(ids[0][slot]),
                            part(y[0], slot, stack.outputs()));
    }
    std::vector<Nvfp4Input> inputs;
    inputs.reserve(ids.width());
    for (Index i = 0; i < x.width() / stack.inputs(); ++i)
      inputs.emplace_back(part(x[0], i, stack.inputs()));
    compute_all(products, inputs);
    return y;
  }
  const std::vector<ExpertBatch> batches = batches_by_expert(ids);
  parallel_for(std::ssize(batches), [&](Index task) {
    const auto& [expert, uses] = batches[task];
    std::vector<float> inputs;
    BlockScales scales;
    if (stack.is_fp8()) scales.weights = stack.scales_of(expert);
    for (const Assignment use : uses) {
      if (stack.is_fp8()) {
        const scalar::QuantizedRow q = scalar::quantize(input_of(x, use, stack.inputs()));
        append(inputs, q.values);
        append(scales.inputs, q.scales);
      } else {
        append(inputs, input_of(x, use, stack.inputs()));
      }
    }

    const std::vector<float> sums =
        multiply(kernel, PackedRows(inputs, stack.inputs()), dot16_operand(stack.values_of(expert)),
                 stack.is_fp8() ? &scales : nullptr);
    const float global_scale = stack.global_scale_of(expert);
    for (Index i = 0; i < std::ssize(uses); ++i) {
      round_into(part(std::span(sums), i, stack.outputs()), global_scale,
                 part(y[uses[i].row], uses[i].slot, stack.outputs()));
    }
  });
  return y;
}

}  // namespace step5::cpu
