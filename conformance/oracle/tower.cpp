// The ops that only the vision tower has.
#include <numbers>

#include "conformance/oracle/oracle.hpp"
#include "ref_cpu/scalar/formulas.hpp"

namespace step5::oracle {
namespace {

/// Two neighbouring entries along one axis of the position table.
struct Straddle {
  Index low = 0;
  Index high = 0;
  double share = 0;  ///< of the higher
  double error = 0;  ///< of the share, which a port works out in FP32
};

Straddle straddle_of(const ops::AddPositions& op, Index index) {
  using enum ops::AddPositions::Resampling;
  if (op.resampling == none || op.grid == op.table_grid) return {index, index};
  const auto at = static_cast<double>(index);
  const auto from = static_cast<double>(op.table_grid);
  const auto to = static_cast<double>(op.grid);
  const double place = op.resampling == by_corners ? at * (from - 1) / (to - 1)
                                                   : std::max((at + 0.5) * from / to - 0.5, 0.0);
  const auto low = static_cast<Index>(place);
  return {low, std::min(low + 1, op.table_grid - 1), place - static_cast<double>(low),
          2 * fp32_error * (place + 1)};
}

Uncertain blend(const Straddle& by, Uncertain low, Uncertain high) {
  if (by.error == 0) return low;
  return (low * (1 - by.share) + high * by.share)
      .off_by(by.error * std::abs(high.value - low.value));
}

double erf_gelu(double x) { return x * std::erfc(-x / std::numbers::sqrt2) / 2; }

double tanh_gelu(double x) {
  return x * logistic(tanh_gelu_slope * x * (1 + tanh_gelu_cubic * x * x));
}

}  // namespace

Estimates apply(const ops::AddPositions& op, const Arithmetic& a, const Estimates& x) {
  return for_each_row(x.positions(), x.width(), [&](Index row, std::span<Uncertain> y) {
    const Straddle down = straddle_of(op, x.position(row) / op.grid);
    const Straddle across = straddle_of(op, x.position(row) % op.grid);
    std::vector<std::vector<float>> corners;
    for (const Index line : {down.low, down.high}) {
      for (const Index column : {across.low, across.high})
        corners.push_back(op.table.read(line * op.table_grid + column, 1).floats());
    }
    for (Index i = 0; i < x.width(); ++i) {
      const Uncertain place = blend(down, blend(across, corners[0][i], corners[1][i]),
                                    blend(across, corners[2][i], corners[3][i]));
      y[i] = a.narrowed(x[row][i]) + a.round(place, bf16);
    }
  });
}

Estimates apply(const ops::GridRope& op, const Arithmetic& a, const Estimates& x) {
  const Index pairs = op.pairs();
  const Format angles = a.recipe.actual(op.angles);
  return for_each_row(x.positions(), x.width(), [&](Index row, std::span<Uncertain> y) {
    for (Index j = 0; j < pairs; ++j) {
      const double exact = op.angle(x.position(row), j);
      // Whatever the tolerance: one step of a large angle would admit any rotation.
      const Uncertain angle = rounded(Uncertain(exact).off_by(exact * op.angle_error(j)), angles);
      const auto entry = [&](auto curve) {
        return a.round(through(curve, angle).off_by(exact == 0 ? 0 : 2 * fp32_error), op.table);
      };
      const Uncertain cosine = entry([](double t) { return std::cos(t); });
      const Uncertain sine = entry([](double t) { return std::sin(t); });
      for (Index head = 0; head < x.width(); head += 2 * pairs) {
        const Index first = head + (op.adjacent_pairs ? 2 * j : j);
        const Index second = first + (op.adjacent_pairs ? 1 : pairs);
        const Uncertain u = a.narrowed(x[row][first]);
        const Uncertain v = a.narrowed(x[row][second]);
        y[first] = a.times(u, cosine, op.products) - a.times(v, sine, op.products);
        y[second] = a.times(v, cosine, op.products) + a.times(u, sine, op.products);
      }
    }
  });
}

Estimates apply(const ops::QuickGelu& op, const Arithmetic& a, const Estimates& x) {
  using enum ops::QuickGelu::Curve;
  return for_each_row(x.positions(), x.width(), [&](Index row, std::span<Uncertain> y) {
    std::ranges::transform(x[row], y.begin(), [&](Uncertain u) {
      u = a.narrowed(u);
      if (op.curve == quick)
        return u * a.round(sigmoid(a.round(u * quick_gelu_slope, op.steps)), op.steps);
      const Uncertain active = through(op.curve == erf ? erf_gelu : tanh_gelu, u);
      return active.off_by(sigmoid_error * (std::abs(active.value) + std::abs(u.value) / 4));
    });
  });
}

Estimates apply(const LayerScale& op, const Arithmetic& a, const Estimates& x) {
  const std::vector<float> gamma = op.weight.floats();
  return for_each_row(x.positions(), x.width(), [&](Index row, std::span<Uncertain> y) {
    for (Index i = 0; i < x.width(); ++i) y[i] = a.narrowed(x[row][i]) * gamma[i];
  });
}

}  // namespace step5::oracle
