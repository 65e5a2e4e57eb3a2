#include "ref_cpu/formats/math64.hpp"

#include <array>
#include <cmath>

namespace step5 {
namespace {

/// A constant to twice FP64's precision.
struct Constant {
  double high;
  double low;
};

constexpr Constant ln2{0x1.62e42fefa39efp-1, 0x1.abc9e3b39803fp-56};
constexpr Constant half_pi{0x1.921fb54442d18p+0, 0x1.1a62633145c07p-54};

struct Reduced {
  int multiple;
  double remainder;
};

/// x = multiple · unit + remainder, with the remainder within half a unit of zero.
Reduced reduce(double x, Constant unit) {
  const double n = std::floor(x / unit.high + 0.5);
  return {static_cast<int>(n), std::fma(-n, unit.low, std::fma(-n, unit.high, x))};
}

constexpr std::array<double, 20> inverse_factorials = [] {
  std::array<double, 20> table{1.0};
  for (int n = 1; n < 20; ++n) table[n] = table[n - 1] / n;
  return table;
}();

/// Σ x^i / (first + i · stride)!, the shape of all three Taylor series.
double series(double x, int first, int stride) {
  double sum = 0.0;
  for (int n = first + (19 - first) / stride * stride; n >= first; n -= stride) {
    sum = sum * x + inverse_factorials[n];
  }
  return sum;
}

/// With x = m · 2^e: ln x = e · ln 2 + 2 · atanh((m − 1) / (m + 1)).
double logarithm(double x) {
  int exponent = 0;
  const double mantissa = std::frexp(x, &exponent);
  const double t = (mantissa - 1.0) / (mantissa + 1.0);
  double sum = 0.0;
  for (int n = 39; n >= 1; n -= 2) sum = sum * (t * t) + 1.0 / n;
  return std::fma(exponent, ln2.high, 2.0 * t * sum);
}

}  // namespace

double power(double base, double exponent) {
  const auto [doublings, r] = reduce(exponent * logarithm(base), ln2);
  return std::ldexp(series(r, 0, 1), doublings);
}

SineCosine sine_cosine(double angle) {
  const auto [quarter_turns, r] = reduce(angle, half_pi);
  const double sine = r * series(-r * r, 1, 2);
  const double cosine = series(-r * r, 0, 2);
  switch (quarter_turns & 3) {
    case 0:
      return {sine, cosine};
    case 1:
      return {cosine, -sine};
    case 2:
      return {-sine, -cosine};
    default:
      return {-cosine, sine};
  }
}

}  // namespace step5
