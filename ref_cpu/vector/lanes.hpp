// Vector types for panel.cpp. Everything has internal linkage, because that file is compiled once
// for each instruction set.
#pragma once

#include <cstdint>
#include <cstring>

#ifdef __AVX2__
#include <immintrin.h>
#endif

namespace step5::cpu {
namespace {

#if defined(__AVX512BW__)
inline constexpr const char* instruction_set = "avx512";
inline constexpr int lanes = 16;
#elif defined(__AVX2__)
inline constexpr const char* instruction_set = "avx2";
inline constexpr int lanes = 8;
#else
inline constexpr const char* instruction_set = "portable";
inline constexpr int lanes = 4;
#endif

using Floats [[gnu::vector_size(4 * lanes)]] = float;
using Ints [[gnu::vector_size(4 * lanes)]] = std::int32_t;
using Words [[gnu::vector_size(4 * lanes)]] = std::uint32_t;
using Halves [[gnu::vector_size(4 * lanes)]] = std::int16_t;  // two for each lane

/// The same bits as another vector type.
template <class To, class From>
To as(const From& x) {
  return __builtin_bit_cast(To, x);
}

template <class Vector>
Vector larger(Vector a, Vector b) {
  return a > b ? a : b;
}

template <class Vector>
Vector smaller(Vector a, Vector b) {
  return a < b ? a : b;
}

/// Of a signed value. That of −2^31 is 2^31.
inline Words magnitude(Words x) {
#if defined(__AVX512BW__)
  return as<Words>(_mm512_maskz_abs_epi32(0xFFFF, as<__m512i>(x)));
#elif defined(__AVX2__)
  return as<Words>(_mm256_abs_epi32(as<__m256i>(x)));
#else
  return as<Ints>(x) < 0 ? -x : x;
#endif
}

inline Ints exponent_field(Floats x) { return as<Ints>(x) >> 23 & 0xFF; }
inline Floats to_floats(Words x) { return __builtin_convertvector(as<Ints>(x), Floats); }

// Three rounds of alternate() transpose what load_rows() gives. AVX2 shuffles quickly only within
// each half of a vector, so there each half takes four rows of its own.

/// Every second word of a and b, starting at word P.
template <int P>
Words alternate(Words a, Words b) {
#if defined(__AVX512BW__)
  return __builtin_shufflevector(a, b, P, P + 2, P + 4, P + 6, P + 8, P + 10, P + 12, P + 14,
                                 P + 16, P + 18, P + 20, P + 22, P + 24, P + 26, P + 28, P + 30);
#elif defined(__AVX2__)
  return as<Words>(__builtin_shufflevector(as<Floats>(a), as<Floats>(b), P, P + 2, P + 8, P + 10,
                                           P + 4, P + 6, P + 12, P + 14));
#else
  return __builtin_shufflevector(a, b, P, P + 2, P + 4, P + 6);
#endif
}

/// Vector `index` of the words of rows that are 8 words long and `stride` bytes apart.
inline Words load_rows(const void* rows, int stride, int index) {
  using Piece[[gnu::vector_size(lanes == 16 ? 32 : 16)]] = std::uint32_t;
  const auto piece = [&](int word) {
    Piece words;
    std::memcpy(&words, static_cast<const char*>(rows) + word / 8 * stride + word % 8 * 4,
                sizeof words);
    return words;
  };
#if defined(__AVX512BW__)
  return __builtin_shufflevector(piece(16 * index), piece(16 * index + 8), 0, 1, 2, 3, 4, 5, 6, 7,
                                 8, 9, 10, 11, 12, 13, 14, 15);
#elif defined(__AVX2__)
  return __builtin_shufflevector(piece(4 * index), piece(4 * index + 32), 0, 1, 2, 3, 4, 5, 6, 7);
#else
  return piece(4 * index);
#endif
}

/// Word w of each lane's row goes to that lane of words[w].
[[gnu::always_inline]] inline void load_transposed(const void* rows, int stride,
                                                   Words (&words)[8]) {
  for (int i = 0; i < 8; ++i) words[i] = load_rows(rows, stride, i);
  for (int round = 0; round < 3; ++round) {
    Words next[8];
    for (int i = 0; i < 4; ++i) {
      next[i] = alternate<0>(words[2 * i], words[2 * i + 1]);
      next[i + 4] = alternate<1>(words[2 * i], words[2 * i + 1]);
    }
    for (int i = 0; i < 8; ++i) words[i] = next[i];
  }
}

}  // namespace
}  // namespace step5::cpu
