#include "ref_cpu/formats/math64.hpp"

#include "ref_cpu/formats/series.hpp"

namespace step5 {
namespace {

constexpr taylor::Constant ln2{0x1.62e42fefa39efp-1, 0x1.abc9e3b39803fp-56};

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
  const auto [doublings, r] = taylor::reduce(exponent * logarithm(base), ln2);
  return std::ldexp(taylor::series<0, 1>(r), doublings);
}

SineCosine sine_cosine(double angle) { return taylor::sine_cosine(angle); }

}  // namespace step5
