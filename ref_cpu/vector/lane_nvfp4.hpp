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

/// Code number K of each lane's eight, times the input and the lane's factor, cut toward zero.
template <int K>
Ints term_units(Words codes, float input, Floats factor) {
#ifdef __AVX512BW__
  const Floats values{0, 0.5F, 1, 1.5F, 2, 3, 4, 6, 0, -0.5F, -1, -1.5F, -2, -3, -4, -6};
  const __m512 code = _mm512_maskz_permutexvar_ps(0xFFFF, as<__m512i>(codes >> 4 * K), values);
  return cut(as<Floats>(code) * input * factor);
#else
  const Floats sizes{0, 0.5F, 1, 1.5F, 2, 3, 4, 6};
  const __m256 size = _mm256_permutevar8x32_ps(sizes, as<__m256i>(codes >> 4 * K));
  return as<Ints>(_mm256_sign_epi32(as<__m256i>(cut(as<Floats>(size) * input * factor)),
                                    as<__m256i>(codes << (28 - 4 * K))));
#endif
}

inline Ints word_units(Words codes, const float* x, Floats factor) {
  return term_units<0>(codes, x[0], factor) + term_units<1>(codes, x[1], factor) +
         term_units<2>(codes, x[2], factor) + term_units<3>(codes, x[3], factor) +
         term_units<4>(codes, x[4], factor) + term_units<5>(codes, x[5], factor) +
         term_units<6>(codes, x[6], factor) + term_units<7>(codes, x[7], factor);
}

inline Floats toward_zero(Ints units) {
  const Floats nearest = __builtin_convertvector(units, Floats);
  const Ints went_up = as<Ints>(magnitude(as<Words>(cut(nearest)))) >
                       as<Ints>(magnitude(as<Words>(units)));  // −1 where it did
  return as<Floats>(as<Ints>(nearest) + went_up);
}

/// `scale` is the E4M3 code of a finite s that is not negative.
[[gnu::always_inline]] inline Floats nvfp4_step(Floats acc, Words low, Words high, Words scale,
                                                const float* x, const std::int8_t* exponents) {
  constexpr int bias = 127;
  constexpr int least_top = bias - 80;  // under the last bit of any term, and safe to scale by
  const Floats s = as<Floats>(scale << 20) * 0x1p120F;
  const Words carries = as<Words>((as<Ints>(s) & 0x7FFFFF) > 0x200000) & 0x08080808;
  const auto of = [&](Words codes, int first) {
    return term_exponents((codes & 0x07070707) | carries, exponents + first);
  };
  Bytes most = larger(larger(of(low, 0), of(low >> 4, 4)), larger(of(high, 8), of(high >> 4, 12)));
  most = larger(most, as<Bytes>(as<Words>(most) << 16));
  most = larger(most, as<Bytes>(as<Words>(most) << 8));
  const Ints of_terms = larger((as<Ints>(most) >> 24) + (as<Ints>(s) >> 23), Ints{} + least_top);
  const Ints top = larger(of_terms << 23, as<Ints>(acc) & 0x7F800000);

  const auto to_units = as<Floats>(((2U * bias + 25) << 23) - as<Words>(top));
  const Floats factor = s * to_units;
  const Ints units =
      cut(acc * to_units) + word_units(low, x, factor) + word_units(high, x + 8, factor);
  return toward_zero(units) * as<Floats>(top - (25 << 23));
}

/// False, with no result, if a scale is negative or NaN.
inline bool multiply_nvfp4(const Nvfp4Panel& panel) {
  constexpr int run_steps = nvfp4_run / 16;
  constexpr int line_bytes = 64;
  const int code_pitch = static_cast<int>(panel.columns / 2);
  const int steps = static_cast<int>(panel.columns / 16);
  Floats acc{};
  Words unsound{};
  for (int run = 0; run < steps; run += run_steps) {
    Words scales[8];
    load_transposed(panel.block_scales + run, steps, scales);
    for (int step = run; const Words four : scales) {
      if (panel.has_next) {
        const Index ahead = Index{lanes} * (steps + step);
        for (int byte = 0; byte < 32 * lanes; byte += line_bytes)
          __builtin_prefetch(panel.codes + 8 * ahead + byte, 0, 2);
        __builtin_prefetch(panel.block_scales + ahead, 0, 2);
      }
      unsound |= four | (four + 0x01010101);
      Words codes[8];
      load_transposed(panel.codes + Index{8} * step, code_pitch, codes);
#pragma GCC unroll 4
      for (int i = 0; i < 4; ++i, ++step) {
        acc = nvfp4_step(acc, codes[2 * i], codes[2 * i + 1], four >> 8 * i & 0x7F,
                         panel.inputs + Index{16} * step, panel.exponents + Index{16} * step);
      }
    }
  }
  for (int lane = 0; lane < lanes; ++lane) {
    if ((unsound[lane] & 0x80808080) != 0) return false;
  }
  std::memcpy(panel.result, &acc, sizeof acc);
  return true;
}

#else

/// It takes a byte shuffle.
inline bool multiply_nvfp4(const Nvfp4Panel& /*panel*/) { return false; }

#endif

}  // namespace
}  // namespace step5::cpu
