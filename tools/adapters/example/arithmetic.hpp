// FP32 arithmetic on rows, and rounding to BF16.
#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>
#include <span>
#include <vector>

using Floats = std::vector<float>;

inline float bf(float x) {
  const auto bits = std::bit_cast<std::uint32_t>(x);
  return std::isnan(x) ? x : std::bit_cast<float>((bits + 0x7FFF + (bits >> 16 & 1)) & 0xFFFF0000);
}

inline Floats bf(Floats x) {
  for (float& value : x) value = bf(value);
  return x;
}

inline float sigmoid(float x) { return 1 / (1 + std::exp(-x)); }

inline float dot(const float* a, const float* b, std::size_t size) {
  float total = 0;
#pragma omp simd reduction(+ : total)
  for (std::size_t i = 0; i < size; ++i) total += a[i] * b[i];
  return total;
}

inline void add_scaled(float* total, const float* x, float scale, std::size_t size) {
#pragma omp simd
  for (std::size_t i = 0; i < size; ++i) total[i] += x[i] * scale;
}

inline Floats sum(Floats a, const Floats& b) {
  add_scaled(a.data(), b.data(), 1, a.size());
  return a;
}

/// `matrix` is [out, in].
inline Floats product(const Floats& x, std::span<const float> matrix) {
  Floats y(matrix.size() / x.size());
  for (std::size_t i = 0; i < y.size(); ++i) y[i] = dot(x.data(), &matrix[i * x.size()], x.size());
  return y;
}

inline Floats swiglu(Floats gate, const Floats& up, float limit) {
  for (std::size_t i = 0; i < gate.size(); ++i) {
    gate[i] = bf(std::min(gate[i] * sigmoid(gate[i]), limit) * std::clamp(up[i], -limit, limit));
  }
  return gate;
}
