// Number formats as the oracle sees them: grids on the real line.
#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>
#include <limits>

#include "ref_cpu/formats/dtype.hpp"

namespace step5::oracle {

struct Format {
  int digits;        ///< significant bits
  int min_exponent;  ///< below this the grid stops getting finer
  double saturation = std::numeric_limits<double>::infinity();
  bool is_pinned = false;  ///< see pinned()

  bool operator==(const Format&) const = default;

  /// The grid's spacing at x.
  double step(double x) const {
    const int exponent = static_cast<int>(std::bit_cast<std::uint64_t>(x) >> 52 & 0x7FF) - 1023;
    const int step_exponent = std::max(exponent, min_exponent) - digits + 1;
    return std::bit_cast<double>(static_cast<std::uint64_t>(step_exponent + 1023) << 52);
  }

  /// To nearest, ties to even.
  double round(double x) const {
    const double to_integer = 0x1.8p52 * step(x);
    return std::clamp((x + to_integer) - to_integer, -saturation, saturation);
  }
};

constexpr Format f32{24, -126};
constexpr Format f16{11, -14};
constexpr Format bf16{8, -126};
constexpr Format e4m3{4, -6, 448};
constexpr Format e5m2{3, -14};
constexpr Format e2m1{2, 0, 6};
constexpr Format int8{7, 6, 127};
constexpr Format int5{4, 3, 15};
constexpr Format int4{3, 2, 7};

/// The format itself, even in a port that works in another type where the model has BF16 or E4M3.
constexpr Format pinned(Format format) {
  format.is_pinned = format == bf16 || format == e4m3 || format.is_pinned;
  return format;
}

/// For a float format.
inline DType type_of(Format format) {
  if (format.digits == e5m2.digits) return DType::e5m2;
  if (format.digits == e4m3.digits) return DType::e4m3;
  if (format.digits == bf16.digits) return DType::bf16;
  return format.digits == f16.digits ? DType::f16 : DType::f32;
}

/// Types at least as wide as FP32, integers among them, count as FP32.
inline Format format_of(DType type) {
  switch (type) {
    case DType::f16:
      return f16;
    case DType::bf16:
      return bf16;
    case DType::e4m3:
      return e4m3;
    case DType::e5m2:
      return e5m2;
    default:
      return f32;
  }
}

}  // namespace step5::oracle
