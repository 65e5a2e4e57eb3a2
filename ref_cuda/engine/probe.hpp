// The cases with which the start-up probe tells dot16 from other ways to round.
#pragma once

#include <span>
#include <vector>

#include "ref_cpu/base/index.hpp"

namespace step5::cuda {

struct Dot16Cases {
  std::vector<float> acc;
  std::vector<float> a;  ///< 16 for each case
  std::vector<float> b;

  /// How many results differ from dot16's in any bit. Where that is NaN, any NaN will do.
  Index mismatches(std::span<const float> results) const;
};

/// The same on every call: cancellation, wide spreads of exponents, subnormals, sums past 32 bits,
/// overflow, and operands that are not finite.
Dot16Cases hard_dot16_cases(Index count);

/// The same, as far as operands that are E4M3 values allow.
Dot16Cases hard_e4m3_cases(Index count);

}  // namespace step5::cuda
