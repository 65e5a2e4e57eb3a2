// dot16 on packed NVFP4 codes, with an output in each lane. Part of panel.cpp.
//
// dot16 cuts each term to whole units of 2^(E − 25), but most terms lose nothing by that. Those are
// summed as integers, four to a lane and instruction. Each other term code · s · x is exact in
// FP32, so it is scaled and cut as in lane_dot16.hpp. The 17 terms cannot overflow 32 bits: a
// weight's significand is at most 1.875, so they add up to less than 62 · 2^25.
#pragma once

#include "ref_cpu/vector/lanes.hpp"
#include "ref_cpu/vector/nvfp4_panel.hpp"

namespace step5::cpu {
namespace {

#ifdef __AVX2__

using Bytes [[gnu::vector_size(4 * lanes)]] = std::int8_t;

#ifdef __AVX512BW__

inline Bytes look_up(__m128i table, Words codes) {
  return as<Bytes>(
      _mm512_shuffle_epi8(_mm512_maskz_broadcast_i32x4(0xFFFF, table), as<__m512i>(codes)));
}
inline Bytes saturated_sum(Bytes a, Bytes b) {
  return as<Bytes>(_mm512_adds_epi8(as<__m512i>(a), as<__m512i>(b)));
}
inline Halves paired_products(Bytes without_sign, Bytes b) {
  return as<Halves>(_mm512_maddubs_epi16(as<__m512i>(without_sign), as<__m512i>(b)));
}
inline Ints paired_products(Halves a, Halves b) {
  return as<Ints>(_mm512_madd_epi16(as<__m512i>(a), as<__m512i>(b)));
}
/// −2^31 if it is out of range.
inline Ints cut(Floats x) { return as<Ints>(_mm512_maskz_cvttps_epi32(0xFFFF, x)); }
inline bool any_bit(Ints x) { return _mm512_test_epi32_mask(as<__m512i>(x), as<__m512i>(x)) != 0; }

#else

inline Bytes look_up(__m128i table, Words codes) {
  return as<Bytes>(_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(table), as<__m256i>(codes)));
}
inline Bytes saturated_sum(Bytes a, Bytes b) {
  return as<Bytes>(_mm256_adds_epi8(as<__m256i>(a), as<__m256i>(b)));
}
inline Halves paired_products(Bytes without_sign, Bytes b) {
  return as<Halves>(_mm256_maddubs_epi16(as<__m256i>(without_sign), as<__m256i>(b)));
}
inline Ints paired_products(Halves a, Halves b) {
  return as<Ints>(_mm256_madd_epi16(as<__m256i>(a), as<__m256i>(b)));
}
inline Ints cut(Floats x) { return as<Ints>(_mm256_cvttps_epi32(x)); }
inline bool any_bit(Ints x) { return _mm256_testz_si256(as<__m256i>(x), as<__m256i>(x)) == 0; }

#endif

/// Four bytes, in every lane.
inline Bytes in_each_lane(const std::int8_t* bytes) {
  std::int32_t four = 0;
  std::memcpy(&four, bytes, sizeof four);
  return as<Bytes>(Ints{} + four);
}

/// Sums of products of a byte up to 24 and a signed one: up to 16 in each lane.
class ByteSums {
 public:
  void add(Bytes small, Bytes b) { pairs_ += paired_products(small, b); }
  Ints times(std::int16_t factor) const { return paired_products(pairs_, Halves{} + factor); }

 private:
  Halves pairs_{};
};

#ifdef __AVX512BW__
/// The same in half the instructions. The first CPUs with AVX-512 lack this one, so the compiler is
/// not told of it.
class VnniSums {
 public:
  void add(Bytes small, Bytes b) { asm("vpdpbusd %2, %1, %0" : "+v"(sums_) : "v"(small), "v"(b)); }
  Ints times(std::int16_t factor) const { return sums_ * factor; }

 private:
  Ints sums_{};
};
#endif

/// What a step's 16 codes give with its inputs, before the block's scale.
struct CodeSums {
  Ints half_quanta;  ///< Σ code · x, of the inputs that are not too fine
  Floats largest;    ///< of |code| times the input's power of two
};

template <class Sums>
[[gnu::always_inline]] inline CodeSums code_sums(const Words* codes, const Nvfp4Step& step) {
  constexpr int offset = 12;  // makes twice a code positive
  const __m128i values = _mm_setr_epi8(12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0);
  const __m128i ranks = _mm_setr_epi8(no_rank, 0, 2, 3, 4, 5, 6, 7, no_rank, 0, 2, 3, 4, 5, 6, 7);
  Sums high;
  Sums low;
  Bytes most = Bytes{} + no_rank;
#pragma GCC unroll 4
  for (int first = 0; first < 16; first += 4) {
    const Words four = codes[first / 8] >> first % 8 & 0x0F0F0F0F;
    const Bytes value = look_up(values, four);
    high.add(value, in_each_lane(step.high + first));
    low.add(value, in_each_lane(step.low + first));
    const Bytes rank = saturated_sum(look_up(ranks, four), in_each_lane(step.ranks + first));
    most = first == 0 ? rank : larger(most, rank);
  }
  most = larger(most, as<Bytes>(as<Words>(most) << 16));
  most = larger(most, as<Bytes>(as<Words>(most) << 8));
  // A rank counts in a float's first bit after the point. The codes' ranks start at 0.5.
  const Words size = (as<Words>(most) >> 24 << 22) + as<std::uint32_t>(step.rank_origin / 2);
  return {high.times(256) + low.times(1) - offset * step.sum,
          as<Ints>(most) < 0 ? Floats{} : as<Floats>(size)};
}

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

/// 2^E as bits.
inline Ints top_of(Floats acc, Floats largest_term) {
  constexpr int least = exponent_bias - 80;  // under the last bit of any term, and safe to scale by
  const Ints of_terms = larger(as<Ints>(largest_term), Ints{} + (least << 23));
  return larger(of_terms, as<Ints>(acc) & 0x7F800000) & 0x7F800000;
}

/// Some vectors of outputs, on their way along the row.
template <class Sums>
class Nvfp4Chains {
 public:
  Nvfp4Chains(const Nvfp4Panel& panel, Index first_output)
      : panel_(panel),
        steps_(static_cast<int>(panel.weights.columns / 16)),
        first_block_(first_output * steps_),
        codes_(panel.weights.codes + first_block_ * step_bytes),
        scales_(panel.weights.block_scales + first_block_) {}

  /// False, with no result, if a scale is negative or NaN.
  bool run(float* result) {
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
      prefetch_next(first_block_ + Index{step} * rows);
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

  /// As many blocks as a step uses.
  void prefetch_next(Index block) const {
    const Nvfp4Rows& next = panel_.next;
    if (block >= nvfp4_panel_outputs * next.columns / 16) return;
    __builtin_prefetch(next.block_scales + block, 0, 2);
    for (int byte = 0; byte < rows * step_bytes; byte += line_bytes)
      __builtin_prefetch(next.codes + block * step_bytes + byte, 0, 2);
  }

  [[gnu::always_inline]] void take_step(int step, const Words (&scales)[nvfp4_vectors][8],
                                        const Words (&codes)[nvfp4_vectors][8],
                                        Floats (&accs)[nvfp4_vectors]) const {
    const int first_word = step % 4 * 2;
    const Nvfp4Step& inputs = panel_.steps[step];
    Ints tops[nvfp4_vectors];
    Floats factors[nvfp4_vectors];
    Ints of_acc[nvfp4_vectors];
    Ints units[nvfp4_vectors];
    Ints fractions{};
#pragma GCC unroll 4
    for (int v = 0; v < nvfp4_vectors; ++v) {
      const Floats s =
          as<Floats>((scales[v][step / 4 % 8] >> step % 4 * 8 & 0x7F) << 20) * 0x1p120F;
      const CodeSums sums = code_sums<Sums>(&codes[v][first_word], inputs);
      tops[v] = top_of(accs[v], sums.largest * s);
      const auto to_units = as<Floats>(((2U * exponent_bias + 25) << 23) - as<Words>(tops[v]));
      factors[v] = s * to_units;
      of_acc[v] = cut(accs[v] * to_units);
      const Floats half_quantum = factors[v] * (inputs.quantum / 2);
      const Ints whole = cut(half_quantum);
      fractions |= as<Ints>(__builtin_convertvector(whole, Floats)) ^ as<Ints>(half_quantum);
      units[v] = as<Ints>(as<Words>(sums.half_quanta) * as<Words>(whole) + as<Words>(of_acc[v]));
    }
    std::uint32_t to_cut = inputs.too_fine;
    if (any_bit(fractions)) [[unlikely]] {  // an accumulator has outgrown the quantum
      to_cut = 0xFFFF;
      std::memcpy(units, of_acc, sizeof units);
    }
    for (; to_cut != 0; to_cut &= to_cut - 1) {
      const int k = __builtin_ctz(to_cut);
      const Floats multiples = multiples_of(panel_.inputs[16 * step + k]);
#pragma GCC unroll 4
      for (int v = 0; v < nvfp4_vectors; ++v)
        units[v] += term_units(codes[v][first_word + k / 8], k % 8, multiples, factors[v]);
    }
#pragma GCC unroll 4
    for (int v = 0; v < nvfp4_vectors; ++v)
      accs[v] = toward_zero(units[v]) * as<Floats>(tops[v] - (25 << 23));
  }

  const Nvfp4Panel& panel_;
  int steps_;
  Index first_block_;
  const std::uint8_t* codes_;
  const std::uint8_t* scales_;
};

template <class Sums>
bool run_chains(const Nvfp4Panel& panel) {
  for (Index first = 0; first < nvfp4_panel_outputs; first += Nvfp4Chains<Sums>::rows) {
    if (!Nvfp4Chains<Sums>(panel, first).run(panel.result + first)) return false;
  }
  return true;
}

inline bool multiply_nvfp4(const Nvfp4Panel& panel) {
#ifdef __AVX512BW__
  if (__builtin_cpu_supports("avx512vnni")) return run_chains<VnniSums>(panel);
#endif
  return run_chains<ByteSums>(panel);
}

#else

/// It takes a byte shuffle.
inline bool multiply_nvfp4(const Nvfp4Panel& /*panel*/) { return false; }

#endif

}  // namespace
}  // namespace step5::cpu
