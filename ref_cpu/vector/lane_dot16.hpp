// dot16 across outputs: each lane follows one row of weights. For panel.cpp only.
#pragma once

#include "ref_cpu/vector/lanes.hpp"
#include "ref_cpu/vector/panel.hpp"

namespace step5::cpu {
namespace {

/// The 16 weights of one step.
struct StepWeights {
  Floats values[16];
  Halves exponents[8];  ///< the biased fields of values 2i and 2i + 1
};

/// The quick way. A product of two BF16 values is exact in FP32, so scaling it by 2^(25 − E) and
/// converting it to an integer is dot16's truncation.
struct FloatSteps {
  /// While every product's exponent is within ±100, nothing overflows or becomes subnormal.
  static constexpr int safe_exponent = 100;
  /// A zero weight counts as 2^−127. Times an input up to this exponent, that cannot be the top.
  static constexpr int largest_input_exponent = 127 - safe_exponent;

  /// Sixteen products always fit in 32 bits. In the rare case that the accumulator, which is under
  /// 2^26 units, pushes their sum past that, it wraps round to at least this size.
  static constexpr std::uint32_t suspect_size = 0x80000000 - (1 << 26);

  Words largest_size{};

  // Three short loops keep more rows in flight than one long one would.
  [[gnu::always_inline]] void operator()(Floats* acc, const Step* x, Index rows,
                                         const StepWeights& w) {
    Floats to_units[panel_rows];
    Words products[panel_rows];
    for (Index row = 0; row < rows; ++row) {
      to_units[row] = divide_power(25, top_power(acc[row], x[row], w));
    }
    for (Index row = 0; row < rows; ++row) {
      Words sum{};
      for (int k = 0; k < 16; ++k) sum += truncate(x[row].values[k] * w.values[k] * to_units[row]);
      products[row] = sum;
    }
    for (Index row = 0; row < rows; ++row) acc[row] = add(acc[row], products[row], to_units[row]);
  }

 private:
  /// 2^exponent / power, for a power of two.
  static Floats divide_power(int exponent, Floats power) {
    return as<Floats>(((exponent + 2U * 127) << 23) - as<Words>(power));
  }

  static Words truncate(Floats x) { return as<Words>(__builtin_convertvector(x, Ints)); }

  /// 2^E.
  static Floats top_power(Floats acc, const Step& x, const StepWeights& w) {
    Halves tops = Halves{} + (127 - safe_exponent);
    for (int pair = 0; pair < 8; ++pair) {
      std::uint32_t both;
      std::memcpy(&both, &x.exponents[2 * pair], sizeof both);
      tops = larger(tops, as<Halves>(Words{} + both) + w.exponents[pair]);
    }
    tops = larger(tops, as<Halves>(as<Words>(tops) >> 16));
    return as<Floats>(larger(as<Ints>(as<Words>(tops) << 23), as<Ints>(acc) & 0x7F800000));
  }

  Floats add(Floats acc, Words products, Floats to_units) {
    const Words sum = products + truncate(acc * to_units);
    const Words size = magnitude(sum);
    largest_size = larger(largest_size, size);
    // With the bit after the first 24 cleared, rounding to nearest is truncation.
    const Floats kept = to_floats(size & ~(size >> 24));
    return as<Floats>(as<Words>(kept) | (sum & 0x80000000)) * divide_power(0, to_units);
  }
};

/// The slower way that holds for any operands: formats/dot16.hpp, lane by lane.
struct IntegerSteps {
  void operator()(Floats* acc, const Step* x, Index rows, const StepWeights& w) const {
    for (Index row = 0; row < rows; ++row) acc[row] = step(acc[row], x[row], w);
  }

 private:
  struct Term {
    Ints negative;
    Ints exponent;
    Words significand;  // in units of 2^(exponent − 25)
  };

  static Term split(Floats x) {
    const Ints field = exponent_field(x);
    const Words fraction = as<Words>(x) & 0x7FFFFF;
    return {as<Ints>(x) < 0, larger(field, Ints{} + 1) - 127,
            (field == 0 ? fraction : fraction | 0x800000) << 2};
  }

  static Floats truncate(Words size, Ints negative, Ints top) {
    const Ints length_field =
        size >> 8 != 0 ? exponent_field(to_floats(size >> 8)) + 8 : exponent_field(to_floats(size));
    const Ints leading = top - 25 + length_field - 127;
    const Ints exponent = larger(leading, Ints{} - 126);
    const Ints excess = exponent + 2 - top;
    const Words significand = excess > 0 ? size >> (excess & 31) : size << (-excess & 31);
    const Words finite = (as<Words>(exponent + 126) << 23) + significand;
    const Words bits = (leading >= 128 ? 0x7F800000 : finite) | as<Words>(negative) << 31;
    return as<Floats>(significand == 0 ? 0 : bits);
  }

  static Floats step(Floats acc, const Step& x, const StepWeights& w) {
    Term terms[17];
    terms[16] = split(acc);
    Floats non_finite = exponent_field(acc) == 0xFF ? acc : 0;
    for (int k = 0; k < 16; ++k) {
      const Floats input = x.values[k] - Floats{};
      const Term a = split(input);
      const Term b = split(w.values[k]);
      terms[k] = {a.negative ^ b.negative, a.exponent + b.exponent,
                  (a.significand >> 18) * (b.significand >> 18) << 11};
      non_finite += larger(a.exponent, b.exponent) == 128 ? input * w.values[k] : 0;
    }

    Ints top = Ints{} - 133;
    for (const Term& term : terms) top = term.significand != 0 ? larger(top, term.exponent) : top;

    Words gains{};  // apart, so that neither sum passes 32 bits
    Words losses{};
    for (const Term& term : terms) {
      const Words units = term.significand >> (smaller(top - term.exponent, Ints{} + 31) & 31);
      gains += units & ~as<Words>(term.negative);
      losses += units & as<Words>(term.negative);
    }
    const Floats sum =
        truncate(larger(gains, losses) - smaller(gains, losses), losses > gains, top);
    return non_finite != 0 ? non_finite : sum;
  }
};

}  // namespace
}  // namespace step5::cpu
