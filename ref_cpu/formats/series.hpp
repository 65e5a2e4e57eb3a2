// The Taylor series behind math64.hpp. The device compiles them too, for its RoPE tables.
#pragma once

#include <cmath>

#include "ref_cpu/base/index.hpp"
#include "ref_cpu/formats/math64.hpp"

namespace step5::taylor {

/// A constant to twice FP64's precision.
struct Constant {
  double high;
  double low;
};

struct Reduced {
  int multiple;
  double remainder;
};

/// x = multiple · unit + remainder, with the remainder within half a unit of zero.
STEP5_HOST_DEVICE inline Reduced reduce(double x, Constant unit) {
  const double n = floor(x / unit.high + 0.5);
  return {static_cast<int>(n), fma(-n, unit.low, fma(-n, unit.high, x))};
}

template <int N>
constexpr double inverse_factorial = inverse_factorial<N - 1> / N;
template <>
inline constexpr double inverse_factorial<0> = 1.0;

/// Σ x^i / (First + i · Stride)! up to 19!, by Horner's rule: the shape of all three series.
template <int First, int Stride>
STEP5_HOST_DEVICE double series([[maybe_unused]] double x) {
  if constexpr (First > 19) {
    return 0.0;
  } else {
    return series<First + Stride, Stride>(x) * x + inverse_factorial<First>;
  }
}

STEP5_HOST_DEVICE inline SineCosine sine_cosine(double angle) {
  constexpr Constant half_pi{0x1.921fb54442d18p+0, 0x1.1a62633145c07p-54};
  const auto [quarter_turns, r] = reduce(angle, half_pi);
  const double sine = r * series<1, 2>(-r * r);
  const double cosine = series<0, 2>(-r * r);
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

}  // namespace step5::taylor
