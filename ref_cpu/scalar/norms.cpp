#include <array>

#include "ref_cpu/scalar/rope.hpp"
#include "ref_cpu/scalar/scalar.hpp"

namespace step5::scalar {
namespace {

using Lanes = std::array<float, norm_lanes>;

float fold(Lanes lanes) {
  for (int half = norm_lanes / 2; half > 0; half /= 2) {
    for (int lane = 0; lane < half; ++lane) lanes[lane] += lanes[lane + half];
  }
  return lanes[0];
}

float mean(std::span<const float> x) {
  Lanes lanes{};
  for (std::size_t i = 0; i < x.size(); ++i) lanes[i % norm_lanes] += x[i];
  return fold(lanes) / static_cast<float>(x.size());
}

float mean_square(std::span<const float> x) {
  Lanes lanes{};
  for (std::size_t i = 0; i < x.size(); ++i) {
    lanes[i % norm_lanes] = fmaf(x[i], x[i], lanes[i % norm_lanes]);
  }
  return fold(lanes) / static_cast<float>(x.size());
}

void rms_norm(std::span<float> x, std::span<const float> weight, float eps) {
  const float r = inverse_root(mean_square(x) + eps);
  for (std::size_t i = 0; i < x.size(); ++i) x[i] = bf((x[i] * r) * (weight[i] + 1.0F));
}

/// Dimensions past the span are untouched.
void rope(std::span<float> head, std::span<const Rotation> rotations) {
  const std::size_t half = rotations.size();
  for (std::size_t j = 0; j < half; ++j) rotate(head[j], head[j + half], rotations[j]);
}

}  // namespace

// [hidden] → [hidden]
Rows apply(const RmsNorm& op, const Rows& x) {
  const std::vector<float> weight = op.weight.floats();
  Rows y = x;
  for (Index row = 0; row < y.size(); ++row) rms_norm(y[row], weight, op.eps);
  return y;
}

// [hidden] → [hidden]
Rows apply(const FinalNorm& op, const Rows& x) {
  Rows narrowed = x;
  for (float& value : narrowed.values()) value = bf(value);
  return apply(op.norm, narrowed);
}

// [heads, dim] → [heads, dim]
Rows apply(const NormRope& op, const Rows& x) {
  const std::vector<float> weight = op.norm.weight.floats();
  const Index dim = std::ssize(weight);
  const RopeTable table(op.rope);
  Rows y = x;
  for (Index row = 0; row < y.size(); ++row) {
    const std::vector<Rotation> rotations = table.at(y.position(row));
    for (Index head = 0; head < y.width() / dim; ++head) {
      rms_norm(part(y[row], head, dim), weight, op.norm.eps);
      rope(part(y[row], head, dim), rotations);
    }
  }
  return y;
}

// [proxy] → [proxy]
Rows apply(const LayerNormRope& op, const Rows& x) {
  const std::vector<float> weight = op.weight.floats();
  const std::vector<float> bias = op.bias.floats();
  const RopeTable table(op.rope);
  Rows y(x.positions(), x.width());
  for (Index row = 0; row < x.size(); ++row) {
    const float m = mean(x[row]);
    const float r = inverse_root(mean_square(x[row]) - m * m + op.eps);
    for (Index i = 0; i < x.width(); ++i) y[row][i] = bf((x[row][i] - m) * r * weight[i] + bias[i]);
    rope(y[row], table.at(y.position(row)));
  }
  return y;
}

}  // namespace step5::scalar
