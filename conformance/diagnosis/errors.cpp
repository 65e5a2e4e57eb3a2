#include "conformance/diagnosis/errors.hpp"

#include "conformance/noise/limits.hpp"

namespace step5 {
namespace {

using oracle::square;
using oracle::Tolerance;

/// Errors are taken to be independent between runs of so many elements. In attention one changed
/// weight moves a whole head, so there the runs are heads.
constexpr Index independent_run = 32;

/// Relative errors: of a few roundings to BF16, and the most that 8-bit inputs give a matmul.
constexpr double rounding_error = 0x1p-8;
constexpr double eight_bit_error = 0.04;
/// Of the squared error. A near miss, such as a scale for a cap, leaves over a tenth.
constexpr double most_unaccounted = 0.05;

double squared_distance(std::span<const double> a, std::span<const double> b) {
  return std::transform_reduce(a.begin(), a.end(), b.begin(), 0.0, std::plus(),
                               [](double x, double y) { return square(x - y); });
}

}  // namespace

bool Lean::is_certain() const { return deviations() > noise::limits::deviations; }

Errors::Errors(const KnownOp& op, const Positions& rows, const Variant* supposed)
    : op_(op), supposed_(supposed), part_width_(op.shape().back()) {
  const oracle::Estimates loose = op.predict(rows, supposed, Tolerance::approximate);
  const oracle::Estimates strict = op.predict(rows, supposed, Tolerance::conformant);
  const Rows found = op.found(rows);
  const oracle::Format output = op.recipe().actual_output();
  strict_room_ = room_ = error_ = Exact(rows, loose.width());
  for (Index row = 0; row < loose.size(); ++row) {
    double squares = 0;
    for (const oracle::Uncertain& x : loose[row]) squares += square(x.value);
    const double size = sizes_.emplace_back(squares > 0 ? std::sqrt(squares) : 1);
    for (Index i = 0; i < width(); ++i) {
      const auto [value, variance, reach] = loose[row][i];
      const double step = std::max(output.step(value), oracle::bf16.step(value));
      strict_room_[row][i] = strict[row][i].variance / square(size);
      error_[row][i] = found[row][i] / size;
      room_[row][i] =
          value == 0 && variance == 0 ? 0 : (variance + square(step) / 12) / square(size);
    }
  }
  // A port that quantises as declared has none of that noise in its error.
  smooth_ = scaled(loose);
  expected_ = scaled(strict);
  if (squared_distance(error_.values(), smooth_.values()) <
      squared_distance(error_.values(), expected_.values())) {
    expected_ = smooth_;
  }
  for (std::size_t i = 0; i < error_.values().size(); ++i) {
    squared_error_ += square(error_.values()[i] -= expected_.values()[i]);
    squared_expected_ += square(expected_.values()[i]);
  }
}

Exact Errors::scaled(const oracle::Estimates& rows) const {
  Exact result(rows.positions(), rows.width());
  for (Index row = 0; row < rows.size(); ++row) {
    for (Index i = 0; i < rows.width(); ++i) result[row][i] = rows[row][i].value / sizes_[row];
  }
  return result;
}

Exact Errors::effect_of(const Variant& variant) const {
  const Variant both = supposed_ != nullptr ? together({supposed_, &variant}) : variant;
  Exact effect = scaled(op_.predict(rows(), &both, Tolerance::approximate));
  std::ranges::transform(effect.values(), smooth_.values(), effect.values().begin(), std::minus());
  return effect;
}

Lean Errors::lean_along(const Exact& direction) const {
  const Index run = role_of(op_.tap()) == Tap::attn_heads ? part_width_
                    : width() % independent_run == 0      ? independent_run
                                                          : 1;
  std::vector<std::pair<double, double>> runs;  // Σ d·e and Σ d·d
  double signal = 0;
  double power = 0;
  double squared_powers = 0;
  for (Index i = 0; i < std::ssize(direction.values()) / run; ++i) {
    const std::span<const double> d = part(direction.values(), i, run);
    const double own = std::inner_product(d.begin(), d.end(), d.begin(), 0.0);
    if (own == 0) continue;
    const std::span<const double> e = part(error_.values(), i, run);
    signal += runs.emplace_back(std::inner_product(d.begin(), d.end(), e.begin(), 0.0), own).first;
    power += own;
    squared_powers += square(own);
  }
  if (runs.size() < 2 || !std::isfinite(signal + power)) return {};
  const double multiple = signal / power;
  double scatter = 0;
  for (const auto& [with_error, own] : runs) scatter += square(with_error - multiple * own);
  const double freedom = std::max(square(power) / squared_powers - 1, 0.1);
  return {multiple, noise::limits::widening(freedom) * std::sqrt(scatter) / power,
          multiple * signal};
}

double Errors::relative_error(double explained) const {
  return std::sqrt(std::max(squared_error_ - explained, 0.0) / (squared_expected_ + 0x1p-126));
}

bool Errors::is_accounted_for(double explained) const {
  return step5::is_accounted_for(squared_error_, squared_error_ - explained, squared_expected_);
}

bool is_accounted_for(double squared_error, double left, double squared_expected) {
  const double of_rounding = square(rounding_error) * squared_expected;
  return left < std::min({of_rounding + most_unaccounted * squared_error, squared_error / 4,
                          square(eight_bit_error) * squared_expected});
}

}  // namespace step5
