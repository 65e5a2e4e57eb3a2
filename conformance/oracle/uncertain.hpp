// An FP64 value together with how far from it a correct port may be. docs/bounds.md derives the
// rules; each operator here is one of them.
#pragma once

#include "conformance/oracle/format.hpp"
#include "ref_cpu/model/rows.hpp"

namespace step5::oracle {

/// What one FP32 operation may lose, relative to its operands: one ulp, which covers truncation,
/// a fused or separate multiply-add, and regrouping.
constexpr double fp32_error = 0x1p-23;

/// A sum of independent errors passes this many standard deviations 3 times in 10^12.
constexpr double max_deviations = 7;

inline double square(double x) { return x * x; }

struct Uncertain {
  double value = 0;
  double variance = 0;  ///< an upper estimate of the mean squared difference
  double reach = 0;     ///< the largest difference, if every error were at its worst

  Uncertain() = default;
  Uncertain(double exact) : value(exact) {}  // NOLINT(google-explicit-constructor)
  Uncertain(double centre, double its_variance, double its_reach)
      : value(centre), variance(its_variance), reach(its_reach) {}

  /// For the ids of tokens and experts.
  explicit operator Index() const { return static_cast<Index>(value); }

  /// The bound: no correct port is further from the value than this.
  double limit() const { return std::min(reach, max_deviations * std::sqrt(variance)); }

  /// With one more error, spread evenly within ±size.
  Uncertain off_by(double size) const { return {value, variance + size * size / 3, reach + size}; }

  /// With one more error, which is itself a sum of many.
  Uncertain with_noise(double added_variance) const {
    return {value, variance + added_variance, reach + max_deviations * std::sqrt(added_variance)};
  }
};

using Estimates = Table<Uncertain>;

inline Uncertain operator-(Uncertain a) { return {-a.value, a.variance, a.reach}; }

inline Uncertain operator+(Uncertain a, Uncertain b) {
  return Uncertain(a.value + b.value, a.variance + b.variance, a.reach + b.reach)
      .off_by(fp32_error * (std::abs(a.value) + std::abs(b.value)));
}

inline Uncertain operator-(Uncertain a, Uncertain b) { return a + -b; }

inline Uncertain operator*(Uncertain a, Uncertain b) {
  const double product = a.value * b.value;
  return Uncertain(product,
                   square(a.value) * b.variance + (square(b.value) + b.variance) * a.variance,
                   std::abs(a.value) * b.reach + (std::abs(b.value) + b.reach) * a.reach)
      .off_by(fp32_error * std::abs(product));
}

/// f(x), with the error scaled by f's steepest secant, across x's bound or one deviation.
template <class Function>
Uncertain through(Function f, Uncertain x) {
  const double y = f(x.value);
  const double limit = x.limit();
  if (limit == 0) return y;
  const auto swing = [&](double by) {
    return std::max(std::abs(f(x.value + by) - y), std::abs(f(x.value - by) - y));
  };
  const double reach = swing(limit);
  return {y,
          std::max(x.variance * square(reach / limit),
                   square(swing(std::min(limit, std::sqrt(x.variance))))),
          reach};
}

/// x^exponent for positive x, to first order, from an instruction good to its last two bits.
inline Uncertain power(Uncertain x, double exponent) {
  const double y = std::pow(x.value, exponent);
  const double slope = std::abs(exponent * y / x.value);
  return Uncertain(y, square(slope) * x.variance, slope * x.reach).off_by(4 * fp32_error * y);
}

/// Fast exponentials scale their argument first, so their error grows with it.
inline double exp_error(double x) { return (4 + std::abs(x)) * fp32_error; }

inline Uncertain exp(Uncertain x) {
  const double y = std::exp(x.value);
  return Uncertain(y, square(y) * x.variance, y * x.reach).off_by(y * exp_error(x.value));
}

inline double logistic(double x) { return 1 / (1 + std::exp(-x)); }

/// A sigmoid σ may be off by this times σ + ¼. The constant admits the form (1 + tanh(x/2)) / 2.
constexpr double sigmoid_error = 4 * fp32_error;

inline Uncertain sigmoid(Uncertain x) {
  const Uncertain y = through(logistic, x);
  return y.off_by(sigmoid_error * (y.value + 0.25));
}

/// The variance that FP32 accumulation adds to a sum of `count` terms, in any order, on tensor
/// cores or off them. `squares` is the sum of the squared terms.
inline double accumulation_variance(Index count, double sum, double squares) {
  const auto n = static_cast<double>(count);
  const double per_unit = fp32_error * (std::sqrt(n) / 4 + n / 32);
  return 2 * square(per_unit) * (square(sum) + squares);
}

/// A sum that may be taken in any order.
class Sum {
 public:
  void add(Uncertain term) {
    total_ = {total_.value + term.value, total_.variance + term.variance,
              total_.reach + term.reach};
    squares_ += square(term.value);
    ++count_;
  }

  Uncertain total() const {
    return total_.with_noise(accumulation_variance(count_, total_.value, squares_));
  }

 private:
  Uncertain total_;
  double squares_ = 0;
  Index count_ = 0;
};

/// Rounding removes an error that stays within one cell of the grid, and turns one that may cross
/// a boundary into a whole step.
inline Uncertain rounded(Uncertain x, Format format) {
  const double centre = format.round(x.value);
  const double limit = x.limit();
  if (limit == 0) return centre;
  const double reach =
      std::max(format.round(x.value + limit) - centre, centre - format.round(x.value - limit));
  if (reach == 0) return centre;

  // An error of d, the distance to the boundary, gives one step: so errors are magnified by at
  // most step / d. The flip itself cannot be more than an even bet.
  const double step = format.step(x.value);
  const double distance = step / 2 - std::abs(x.value - centre);
  const double odds = std::min(0.25, x.variance / (square(distance) + 1e-300));
  return {centre, x.variance + square(step) * odds, reach};
}

}  // namespace step5::oracle
