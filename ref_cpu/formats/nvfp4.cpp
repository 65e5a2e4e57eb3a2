#include "ref_cpu/formats/nvfp4.hpp"

#include <algorithm>
#include <array>

#include "ref_cpu/base/clones.hpp"
#include "ref_cpu/formats/numbers.hpp"

namespace step5 {
namespace {

constexpr float e2m1_max = 6.0F;
constexpr float e4m3_least = 0x1p-9F;

// Each step is a plain loop over a run of blocks, which the compiler turns into vector code.
constexpr Index run_blocks = 64;
constexpr Index run_weights = run_blocks * nvfp4_block;

std::uint8_t block_scale(float largest_magnitude, float global_scale) {
  const float scale = largest_magnitude / (e2m1_max * global_scale);
  return encode_e4m3(clamp(scale == 0 ? 1.0F : scale, e4m3_least, e4m3_max));
}

/// The size that encode_e2m1() picks, without branches.
float nearest_e2m1(float size) {
  const float bounded = size < e2m1_max ? size : e2m1_max;
  // Floats from 2^22 up are spaced 0.5 apart, as the codes below 1 are.
  const float subnormal = (bounded + 0x1p22F) - 0x1p22F;
  const float normal = float_from(shift_to_nearest(bits_of(bounded), 22) << 22);
  return bounded < 1 ? subnormal : normal;
}

std::uint32_t e2m1_code(float exact_size) {
  const std::uint32_t normal = (bits_of(exact_size) >> 22) - ((127 - 1) << 1);
  return exact_size < 1 ? static_cast<std::uint32_t>(exact_size > 0) : normal;
}

/// Sums in a fixed shape, so that the result does not depend on the width of a vector.
double sum_of_squares(const float* values, Index blocks) {
  std::array<double, nvfp4_block> lanes{};
  for (Index block = 0; block < blocks; ++block) {
#pragma GCC unroll 1
    for (Index i = 0; i < nvfp4_block; ++i) {
      const double value = values[block * nvfp4_block + i];
      lanes[i] += value * value;
    }
  }
  double sum = 0;
  for (const double lane : lanes) sum += lane;
  return sum;
}

float largest_magnitude_of(const float* values, Index count) {
  std::uint32_t largest = 0;
#pragma GCC unroll 1
  for (Index i = 0; i < count; ++i) largest = std::max(largest, bits_of(values[i]) & 0x7FFFFFFF);
  return float_from(largest);
}

STEP5_CLONES QuantizationError quantize_run(const float* w, Index blocks, float g,
                                            std::uint8_t* __restrict codes,
                                            std::uint8_t* __restrict block_scales) {
  const Index count = blocks * nvfp4_block;
  float largest[run_blocks];
  for (Index b = 0; b < blocks; ++b) {
    largest[b] = largest_magnitude_of(w + b * nvfp4_block, nvfp4_block);
  }
  float s[run_blocks];
  for (Index b = 0; b < blocks; ++b) {
    block_scales[b] = block_scale(largest[b], g);
    s[b] = decode_e4m3(block_scales[b]);
  }

  std::uint32_t nibbles[run_weights];
  float errors[run_weights];
  for (Index b = 0; b < blocks; ++b) {
    const float step = std::max(s[b] * g, 0x1p-149F);  // never 0 / 0
#pragma GCC unroll 1
    for (Index i = 0; i < nvfp4_block; ++i) {
      const Index k = b * nvfp4_block + i;
      const float scaled = w[k] / step;
      const float size = nearest_e2m1(fabsf(scaled));
      nibbles[k] = e2m1_code(size) | (scaled < 0 ? 8 : 0);
      errors[k] = fabsf(w[k]) - size * s[b] * g;
    }
  }
  for (Index i = 0; i < count / 2; ++i) codes[i] = nibbles[2 * i] | nibbles[2 * i + 1] << 4;
  return {sum_of_squares(w, blocks), sum_of_squares(errors, blocks),
          largest_magnitude_of(errors, count)};
}

using WidenedCodes = std::array<std::array<std::uint16_t, 16>, 256>;  // [scale, code]

WidenedCodes widen_every_code() {
  WidenedCodes table;
  for (int scale = 0; scale < 256; ++scale) {
    for (int code = 0; code < 16; ++code) {
      table[scale][code] = encode_bf16(decode_e2m1(code) * decode_e4m3(scale));
    }
  }
  return table;
}

}  // namespace

float nvfp4_global_scale(float largest_magnitude) {
  const float scale = largest_magnitude / (e2m1_max * e4m3_max);
  return scale == 0 ? 1.0F : scale;
}

void QuantizationError::include(const QuantizationError& other) {
  signal += other.signal;
  noise += other.noise;
  largest = maximum(largest, other.largest);
}

double QuantizationError::relative() const { return signal == 0 ? 0 : std::sqrt(noise / signal); }

QuantizationError quantize_nvfp4(std::span<const float> w, float global_scale, std::uint8_t* codes,
                                 std::uint8_t* block_scales) {
  QuantizationError error;
  const Index blocks = std::ssize(w) / nvfp4_block;
  for (Index first = 0; first < blocks; first += run_blocks) {
    error.include(quantize_run(&w[first * nvfp4_block], std::min(run_blocks, blocks - first),
                               global_scale, codes + first * nvfp4_block / 2,
                               block_scales + first));
  }
  return error;
}

void widen_nvfp4(const std::uint8_t* codes, std::span<const std::uint8_t> block_scales,
                 std::uint16_t* widened) {
  static const WidenedCodes table = widen_every_code();
  for (const std::uint8_t scale : block_scales) {
    for (Index pair = 0; pair < nvfp4_block / 2; ++pair) {
      const std::uint8_t both = *codes++;
      *widened++ = table[scale][both & 0xF];
      *widened++ = table[scale][both >> 4];
    }
  }
}

}  // namespace step5
