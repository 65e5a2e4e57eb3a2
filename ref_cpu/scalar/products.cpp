#include "ref_cpu/scalar/products.hpp"

#include "ref_cpu/formats/dot16.hpp"
#include "ref_cpu/model/dispatch.hpp"
#include "ref_cpu/model/inputs.hpp"
#include "ref_cpu/scalar/scalar.hpp"

namespace step5::scalar {
namespace {

/// Σ x·w with a fresh chain for each block of 128, joined by acc = fma(chain, scale, acc).
float blockwise_chain(std::span<const float> x, std::span<const float> w,
                      std::span<const float> scales) {
  float acc = 0.0F;
  for (Index first = 0; first < std::ssize(x); first += fp8_block) {
    const float block = chain(&x[first], &w[first], std::min(fp8_block, std::ssize(x) - first));
    acc = fmaf(block, scales[first / fp8_block], acc);
  }
  return acc;
}

/// For NVFP4, `w` holds code · s and `g` is the global scale. For BF16, `g` is 1.
void bf16_product(const Matrix& w, float g, std::span<const float> x, std::span<float> y) {
  for (Index n = 0; n < w.rows; ++n) y[n] = bf(chain(x.data(), w.row(n).data(), w.columns) * g);
}

void fp8_product(const Matrix& w, std::span<const float> weight_scales, std::span<const float> x,
                 std::span<float> y) {
  const QuantizedRow q = quantize(x);
  const Index blocks = std::ssize(q.scales);
  std::vector<float> scales(blocks);
  for (Index n = 0; n < w.rows; ++n) {
    for (Index block = 0; block < blocks; ++block) {
      scales[block] = q.scales[block] * weight_scales[n / fp8_block * blocks + block];
    }
    y[n] = bf(blockwise_chain(q.values, w.row(n), scales));
  }
}

}  // namespace

QuantizedRow quantize(std::span<const float> x) {
  QuantizedRow q;
  for (Index first = 0; first < std::ssize(x); first += fp8_block) {
    const auto block = x.subspan(first, std::min(fp8_block, std::ssize(x) - first));
    float largest = 0.0F;
    for (const float value : block) largest = maximum(largest, fabsf(value));
    const float scale = activation_scale(largest);
    for (const float value : block) q.values.push_back(quantize_activation(value, scale));
    q.scales.push_back(scale);
  }
  return q;
}

// a token → [hidden]
Rows apply(const Embed& op, const Rows& tokens) {
  Rows y(shifted(tokens.positions(), -op.ahead), op.table.spec.columns());
  for (Index row = 0; row < y.size(); ++row) {
    const auto token = static_cast<Index>(tokens[row][0]);
    std::ranges::copy(dot16_operand(op.table.read(token, 1)).floats(), y[row].begin());
    std::ranges::transform(image_row_in(tokens[row]), y[row].begin(),
                           [](float x) { return bf(x); });
  }
  return y;
}

// [inputs] → [outputs]
Rows apply(const BiasedLinear& op, const Rows& x) {
  const Matrix w = dot16_operand(op.weight.read());
  const std::vector<float> bias = op.bias.floats();
  Rows y(x.positions(), w.rows);
  for (Index n = 0; n < w.rows; ++n) {
    const std::vector<float> weights = w.row(n);
    for (Index row = 0; row < x.size(); ++row)
      y[row][n] = bf(chain(x[row].data(), weights.data(), w.columns) + bias[n]);
  }
  return y;
}

// [inputs] → [outputs]
Rows apply(const Linear& op, const Rows& x) {
  const Matrix w = dot16_operand(op.weight.read());
  const float g = op.weight.global_scale();
  Rows y(x.positions(), w.rows);
  for (Index row = 0; row < x.size(); ++row) bf16_product(w, g, x[row], y[row]);
  return y;
}

// [inputs] → [outputs]
Rows apply(const ScaledLinear& op, const Rows& x) {
  Rows y = apply(op.linear, x);
  for (float& value : y.values()) value *= op.scale;
  return y;
}

// [hidden] → [experts]. Short chains keep the unrounded result close to FP64.
Rows apply(const RouterLogits& op, const Rows& x) {
  const Matrix w = dot16_operand(op.weight.read());
  const std::vector<float> ones(ceil_div(w.columns, fp8_block), 1.0F);
  Rows y(x.positions(), w.rows);
  for (Index row = 0; row < x.size(); ++row) {
    for (Index n = 0; n < w.rows; ++n) y[row][n] = blockwise_chain(x[row], w.row(n), ones);
  }
  return y;
}

// [inputs] or [slots, inputs], [slots] → [slots, outputs]
Rows apply(const ExpertLinear& op, const Rows& x, const Rows& ids) {
  const ExpertStack& stack = op.stack;
  Rows y(x.positions(), ids.width() * stack.outputs());
  for (Index row = 0; row < x.size(); ++row) {
    for (Index slot = 0; slot < ids.width(); ++slot) {
      const auto expert = static_cast<Index>(ids[row][slot]);
      const auto input = input_of(x, {row, slot}, stack.inputs());
      const auto output = part(y[row], slot, stack.outputs());
      const Matrix w = dot16_operand(stack.values_of(expert));
      if (stack.is_fp8()) {
        fp8_product(w, stack.scales_of(expert), input, output);
      } else {
        bf16_product(w, stack.global_scale_of(expert), input, output);
      }
    }
  }
  return y;
}

}  // namespace step5::scalar
