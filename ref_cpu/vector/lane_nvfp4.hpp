// dot16 on packed NVFP4 codes, with an output in each lane. Part of panel.cpp.
//
// A term code · s · x is exact in FP32, so it is scaled by 2^(25 − E) and cut to an integer, as in
// lane_dot16.hpp. E comes from a table of the codes' exponents, a byte for each. The 17 terms
// cannot overflow 32 bits: a weight's significand is at most 1.875, so they add up to less than 62
// · 2^25.
#pragma once

#include "ref_cpu/vector/lanes.hpp"
#include "ref_cpu/vector/nvfp4_panel.hpp"

namespace step5::cpu {
namespace {

#ifdef __AVX2__

using Bytes [[gnu::vector_size(4 * lanes)]] = std::int8_t;

/// The exponent of code · s beyond that of s, plus that of the input, for four codes in each lane.
/// Bit 3 of a byte says that s's significand is at least 4/3, so that 1.5 times it carries.
inline Bytes term_exponents(Words sizes, const std::int8_t* of_inputs) {
  constexpr char none = no_byte_exponent;
  const __m128i table = _mm_setr_epi8(none, -1, 0, 0, 1, 1, 2, 2, none, -1, 0, 1, 1, 2, 2, 3);
  std::int32_t four = 0;
  std::memcpy(&four, of_inputs, sizeof four);
#ifdef __AVX512BW__
  const __m512i tables = _mm512_maskz_broadcast_i32x4(0xFFFF, table);
  return as<Bytes>(
      _mm512_adds_epi8(_mm512_shuffle_epi8(tables, as<__m512i>(sizes)), _mm512_set1_epi32(four)));
#else
  const __m256i tables = _mm256_broadcastsi128_si256(table);
  return as<Bytes>(
      _mm256_adds_epi8(_mm256_shuffle_epi8(tables, as<__m256i>(sizes)), _mm256_set1_epi32(four)));
#endif
}

inline Ints cut(Floats x) { return __builtin_convertvector(x, Ints); }

/// Several vectors of outputs go through their steps together. They share each input's multiples,
/// and one's work fills the wait for another's accumulator.
inline constexpr int nvfp4_vectors = lanes == 16 ? 4 : 2;

/// The input times each code. Eight lanes hold only the positive ones.
inline Floats multiples_of(float input) {
#ifdef __AVX512BW__
  return Floats{0, 0.5F, 1, 1.5F, 2, 3, 4, 6, 0, -0.5F, -1, -1.5F, -2, -3, -4, -6} * input;
#else
  return Floats{0, 0.5F, 1, 1.5F, 2, 3, 4, 6} * input;
#endif
}

/// Code number k of each lane's eight, times the input and the lane's factor, cut toward zero.
[[gnu::always_inline]] inline Ints term_units(Words codes, int k, Floats multiples, Floats factor) {
#ifdef __AVX512BW__
  const __m512 term = _mm512_maskz_permutexvar_ps(0xFFFF, as<__m512i>(codes >> 4 * k), multiples);
  return cut(as<Floats>(term) * factor);
#else
  const __m256 size = _mm256_permutevar8x32_ps(multiples, as<__m256i>(codes >> 4 * k));
  return as<Ints>(_mm256_sign_epi32(as<__m256i>(cut(as<Floats>(size) * factor)),
                                    as<__m256i>(codes << (28 - 4 * k))));
#endif
}

inline Floats toward_zero(Ints units) {
#ifdef __AVX512BW__
  return _mm512_maskz_cvt_roundepi32_ps(0xFFFF, as<__m512i>(units),
                                        _MM_FROUND_TO_ZERO | _MM_FROUND_NO_EXC);
#else
  const Floats nearest = __builtin_convertvector(units, Floats);
  const Ints went_up = as<Ints>(magnitude(as<Words>(cut(nearest)))) >
                       as<Ints>(magnitude(as<Words>(units)));  // −1 where it did
  return as<Floats>(as<Ints>(nearest) + went_up);
#endif
}

inline constexpr int exponent_bias = 127;

/// 2^E as bits, for the step's 16 codes in two words.
[[gnu::always_inline]] inline Ints top_of(Floats acc, const Words* codes, Floats s,
                                          const std::int8_t* exponents) {
  constexpr int least = exponent_bias - 80;  // under the last bit of any term, and safe to scale by
  const Words carries = as<Words>((as<Ints>(s) & 0x7FFFFF) > 0x200000) & 0x08080808;
  const auto of = [&](Words some, int first) {
    return term_exponents((some & 0x07070707) | carries, exponents + first);
  };
  Bytes most = larger(larger(of(codes[0], 0), of(codes[0] >> 4, 4)),
                      larger(of(codes[1], 8), of(codes[1] >> 4, 12)));
  most = larger(most, as<Bytes>(as<Words>(most) << 16));
  most = larger(most, as<Bytes>(as<Words>(most) << 8));
  const Ints of_terms = larger((as<Ints>(most) >> 24) + (as<Ints>(s) >> 23), Ints{} + least);
  return larger(of_terms << 23, as<Ints>(acc) & 0x7F800000);
}

/// Some vectors of outputs, on their way along the row.
class Nvfp4Chains {
 public:
  Nvfp4Chains(const Nvfp4Panel& panel, Index first_output)
      : panel_(panel),
        steps_(static_cast<int>(panel.columns / 16)),
        codes_(panel.codes + first_output * steps_ * step_bytes),
        scales_(panel.block_scales + first_output * steps_) {}

  /// False, with no result, if a scale is negative or NaN.
  bool run(float* result) {
    for (int byte = 0; byte < rows * steps_; byte += line_bytes)
      __builtin_prefetch(scales_ + byte, 0, 2);
    for (int step = 0; step < steps_ahead; ++step) prefetch_codes(step);
    Floats accs[nvfp4_vectors] = {};
    Words unsound{};
    Words scales[nvfp4_vectors][8];
    Words codes[nvfp4_vectors][8];
    for (int step = 0; step < steps_; ++step) {
      for (Index v = 0; v < nvfp4_vectors && step % 4 == 0; ++v) {
        if (step % 32 == 0) load_transposed(scales_ + v * lanes * steps_ + step, steps_, scales[v]);
        load_transposed(codes_ + (v * lanes * steps_ + step) * step_bytes, steps_ * step_bytes,
                        codes[v]);
        const Words four = scales[v][step / 4 % 8];
        unsound |= four | (four + 0x01010101);
      }
      if (step + steps_ahead < steps_) prefetch_codes(step + steps_ahead);
      take_step(step, scales, codes, accs);
    }
    for (int lane = 0; lane < lanes; ++lane) {
      if ((unsound[lane] & 0x80808080) != 0) return false;
    }
    std::memcpy(result, accs, sizeof accs);
    return true;
  }

  static constexpr int rows = nvfp4_vectors * lanes;

 private:
  static constexpr int step_bytes = 8;
  static constexpr int line_bytes = 64;
  static constexpr int line_steps = line_bytes / step_bytes;
  static constexpr int steps_ahead = 2 * line_steps;

  /// These are too many streams for the hardware to follow. Each step asks for some rows' lines.
  void prefetch_codes(int step) const {
    constexpr int share = rows / line_steps;
    const Index first = Index{step % line_steps} * share;
    for (Index row = first; row < first + share; ++row)
      __builtin_prefetch(codes_ + (row * steps_ + step) * step_bytes, 0, 2);
  }

  [[gnu::always_inline]] void take_step(int step, const Words (&scales)[nvfp4_vectors][8],
                                        const Words (&codes)[nvfp4_vectors][8],
                                        Floats (&accs)[nvfp4_vectors]) const {
    const int first_word = step % 4 * 2;
    const Index first_input = Index{16} * step;
    Ints tops[nvfp4_vectors];
    Ints units[nvfp4_vectors];
    Floats factors[nvfp4_vectors];
#pragma GCC unroll 4
    for (int v = 0; v < nvfp4_vectors; ++v) {
      const Floats s =
          as<Floats>((scales[v][step / 4 % 8] >> step % 4 * 8 & 0x7F) << 20) * 0x1p120F;
      tops[v] = top_of(accs[v], &codes[v][first_word], s, panel_.exponents + first_input);
      const auto to_units = as<Floats>(((2U * exponent_bias + 25) << 23) - as<Words>(tops[v]));
      factors[v] = s * to_units;
      units[v] = cut(accs[v] * to_units);
    }
#pragma GCC unroll 16
    for (int k = 0; k < 16; ++k) {
      const Floats multiples = multiples_of(panel_.inputs[first_input + k]);
#pragma GCC unroll 4
      for (int v = 0; v < nvfp4_vectors; ++v) {
        units[v] += term_units(codes[v][first_word + k / 8], k % 8, multiples, factors[v]);
        asm("" : "+v"(units[v]));  // or the compiler regroups the sums, and runs out of registers
      }
    }
#pragma GCC unroll 4
    for (int v = 0; v < nvfp4_vectors; ++v)
      accs[v] = toward_zero(units[v]) * as<Floats>(tops[v] - (25 << 23));
  }

  const Nvfp4Panel& panel_;
  int steps_;
  const std::uint8_t* codes_;
  const std::uint8_t* scales_;
};

inline bool multiply_nvfp4(const Nvfp4Panel& panel) {
  for (Index first = 0; first < nvfp4_panel_outputs; first += Nvfp4Chains::rows) {
    if (!Nvfp4Chains(panel, first).run(panel.result + first)) return false;
  }
  return true;
}

#else

/// It takes a byte shuffle.
inline bool multiply_nvfp4(const Nvfp4Panel& /*panel*/) { return false; }

#endif

}  // namespace
}  // namespace step5::cpu
