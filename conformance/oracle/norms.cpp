#include "conformance/oracle/oracle.hpp"

namespace step5::oracle {
namespace {

void normalize(const ops::Norm& op, std::span<const Uncertain> scales, std::span<const float> bias,
               std::span<Uncertain> x) {
  Sum sum;
  Sum squares;
  for (const Uncertain& value : x) {
    sum.add(value);
    squares.add({square(value.value), 4 * square(value.value) * value.variance,
                 2 * std::abs(value.value) * value.reach});
  }
  const double share = 1 / static_cast<double>(x.size());
  const Uncertain mean = sum.total() * share;
  const Uncertain spread = squares.total() * share - (op.divides_by_deviation ? mean * mean : 0);
  const Uncertain r = power(spread + op.eps, -0.5);
  for (std::size_t i = 0; i < x.size(); ++i) {
    Uncertain unit = (op.subtracts_mean ? x[i] - mean : x[i]) * r;
    // However long the gap before it, a normalised value is no worse than an unrelated one.
    unit.variance = std::min(unit.variance, square(unit.value) + 1);
    unit.reach = unit.limit();
    x[i] = bias.empty() ? unit * scales[i] : unit * scales[i] + bias[i];
  }
}

struct Turn {
  Uncertain cosine;
  Uncertain sine;
};

Turn turn(const ops::Norm& op, const Arithmetic& a, Index position, Index pair) {
  const double angle = static_cast<float>(position) * op.frequencies[pair];
  const double error = std::abs(angle) * op.angle_error(pair) * fp32_error;
  const auto entry = [&](double value, double slope) {
    const double moved = std::min(2.0, std::abs(slope) * error + square(error) / 2);
    return a.round(Uncertain(value).off_by(position == 0 ? 0 : moved + 2 * fp32_error), op.table);
  };
  return {entry(std::cos(angle), std::sin(angle)), entry(std::sin(angle), std::cos(angle))};
}

void rotate(const ops::Norm& op, const Arithmetic& a, std::span<const Turn> turns,
            std::span<Uncertain> head) {
  const auto times = [&](Uncertain x, Uncertain y) { return a.times(x, y, op.rope_products); };
  for (Uncertain& value : head) value = a.round(value, op.before_rope);
  for (std::size_t j = 0; j < turns.size(); ++j) {
    Uncertain& first = head[op.adjacent_pairs ? 2 * j : j];
    Uncertain& second = head[op.adjacent_pairs ? 2 * j + 1 : j + turns.size()];
    const Uncertain turned = times(first, turns[j].cosine) - times(second, turns[j].sine);
    second = times(first, turns[j].sine) + times(second, turns[j].cosine);
    first = turned;
  }
}

}  // namespace

Estimates apply(const ops::Norm& op, const Arithmetic& a, const Estimates& x) {
  const auto as_used = [&](const Weight& stored) {
    std::vector<float> values = stored ? stored.floats() : std::vector<float>();
    for (float& value : values)
      value = static_cast<float>(a.recipe.actual(op.weights).round(value));
    return values;
  };
  std::vector<Uncertain> scales;
  for (const float weight : as_used(op.weight)) {
    const double scale = op.scale.round(f32.round(weight + op.weight_offset));
    scales.push_back(a.narrowed(Uncertain(scale).off_by(fp32_error * (1 + std::abs(weight)))));
  }
  const std::vector<float> bias = as_used(op.bias);
  const Index dim = std::ssize(scales);

  return for_each_row(x.positions(), x.width(), [&](Index row, std::span<Uncertain> y) {
    for (Index i = 0; i < x.width(); ++i) y[i] = a.round(x[row][i], op.input);
    std::vector<Turn> turns;
    for (Index j = 0; j < std::ssize(op.frequencies); ++j)
      turns.push_back(turn(op, a, x.position(row) + op.position_offset, j));
    for (Index head = 0; head < x.width() / dim; ++head) {
      if (op.enabled) normalize(op, scales, bias, part(y, head, dim));
      if (!turns.empty()) rotate(op, a, turns, part(y, head, dim));
    }
  });
}

}  // namespace step5::oracle
