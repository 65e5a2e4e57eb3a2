#include "ref_cuda/engine/probe.hpp"

#include <algorithm>
#include <array>

#include "fixtures/draw.hpp"
#include "ref_cpu/formats/dot16.hpp"

namespace step5::cuda {
namespace {

enum class Twist { none, cancelling, piling_up, sparse, not_finite };

/// Exponents are drawn from centre ± spread.
struct Kind {
  int a_centre;
  int b_centre;
  int spread;
  Twist twist = Twist::none;
};

constexpr std::array kinds{
    Kind{0, 0, 2},
    Kind{0, 0, 12},                     // most terms lose bits
    Kind{0, 0, 60},                     // most terms vanish
    Kind{0, 0, 6, Twist::cancelling},   // only the lost bits decide
    Kind{0, 0, 0, Twist::piling_up},    // the sum passes 32 bits
    Kind{0, 0, 20, Twist::sparse},      // zeros must not set the exponent
    Kind{-127, 100, 3},                 // subnormal operands
    Kind{-68, -68, 6},                  // subnormal results
    Kind{62, 63, 2},                    // overflow
    Kind{0, 0, 90, Twist::not_finite},  // beside zeros, subnormals and products that overflow
};

constexpr std::array e4m3_kinds{
    Kind{0, 0, 2},
    Kind{0, 0, 9},
    Kind{0, 0, 9, Twist::cancelling},
    Kind{0, 0, 0, Twist::piling_up},
    Kind{0, 0, 9, Twist::sparse},
    Kind{-8, -8, 2},  // subnormal codes
    Kind{0, 0, 9, Twist::not_finite},
};

class Dice {
 public:
  int below(int count) { return static_cast<int>(random_bits(0, next_++) % count); }

  float number(int centre, int spread) {
    const std::uint32_t field = std::clamp(centre - spread + below(2 * spread + 1) + 127, 0, 254);
    const std::uint32_t sign = below(2);
    return float_from(sign << 31 | field << 23 | below(1 << 23));
  }

  float bf16(int centre, int spread) { return decode_bf16(bits_of(number(centre, spread)) >> 16); }

 private:
  Index next_ = 0;
};

void apply(Twist twist, Dice& dice, float& acc, float* a, float* b) {
  const std::array specials{infinity(), -infinity(), infinity(), canonical_nan(), 0.0F, 0x1p-130F};
  const auto special = [&] { return specials.at(dice.below(specials.size())); };
  for (int k = 0; k < dot16_width; ++k) {
    if (twist == Twist::cancelling && k >= 9) {
      a[k] = -a[k - 8];
      b[k] = b[k - 8];
    } else if (twist == Twist::piling_up) {
      a[k] = float_from(bits_of(std::abs(a[k])) | 0x7C0000);
      b[k] = float_from(bits_of(std::abs(b[k])) | 0x7C0000);
      acc = std::abs(acc);
    } else if (twist == Twist::sparse && dice.below(4) != 0) {
      a[k] *= 0.0F;
    } else if (twist == Twist::not_finite && dice.below(8) == 0) {
      a[k] = special();
      if (dice.below(3) == 0) b[k] = special();
      if (dice.below(2) == 0) std::swap(a[k], b[k]);
    }
  }
  if (twist == Twist::cancelling) acc = -a[0] * b[0];
  if (twist == Twist::sparse && dice.below(2) == 0) acc *= 0.0F;
  if (twist == Twist::not_finite && dice.below(4) == 0) acc = special();
}

Dot16Cases cases_of(std::span<const Kind> choices, float (*round)(float), Index count) {
  Dice dice;
  Dot16Cases cases;
  for (Index i = 0; i < count; ++i) {
    const Kind& kind = choices[dice.below(static_cast<int>(choices.size()))];
    cases.acc.push_back(dice.number(kind.a_centre + kind.b_centre, kind.spread));
    for (int k = 0; k < dot16_width; ++k) {
      cases.a.push_back(round(dice.bf16(kind.a_centre, kind.spread)));
      cases.b.push_back(round(dice.bf16(kind.b_centre, kind.spread)));
    }
    apply(kind.twist, dice, cases.acc[i], &cases.a[i * dot16_width], &cases.b[i * dot16_width]);
  }
  std::ranges::transform(cases.a, cases.a.begin(), round);  // what the twists have changed
  std::ranges::transform(cases.b, cases.b.begin(), round);
  return cases;
}

}  // namespace

Index Dot16Cases::mismatches(std::span<const float> results) const {
  Index count = 0;
  for (Index i = 0; i < std::ssize(acc); ++i) {
    const float expected = dot16(acc[i], &a[i * dot16_width], &b[i * dot16_width]);
    const bool same =
        is_nan(expected) ? is_nan(results[i]) : bits_of(results[i]) == bits_of(expected);
    count += same ? 0 : 1;
  }
  return count;
}

Dot16Cases hard_dot16_cases(Index count) { return cases_of(kinds, bf, count); }

Dot16Cases hard_e4m3_cases(Index count) { return cases_of(e4m3_kinds, fp8, count); }

}  // namespace step5::cuda
