#include "ref_cpu/formats/ggml.hpp"

#include <array>

#include "ref_cpu/formats/dtype.hpp"

namespace step5 {
namespace {

using Block = const std::uint8_t*;

template <DType Type>
void decode_one(Block at, float* value) {
  decode_floats(Type, reinterpret_cast<const std::byte*>(at), {value, 1});
}

float half_at(Block at) {
  float value = 0;
  decode_one<DType::f16>(at, &value);
  return value;
}

/// Field i of an array in which `span` bytes hold the first `span` fields in their lowest bits, the
/// next `span` above those, and so on.
template <int Bits>
int field(Block bytes, int span, int i) {
  constexpr int per_byte = 8 / Bits;
  const int byte = i / (span * per_byte) * span + i % span;
  return bytes[byte] >> (i / span % per_byte * Bits) & ((1 << Bits) - 1);
}

float scaled(float scale, int code) { return scale * static_cast<float>(code); }

void decode_q8_0(Block b, float* y) {
  const float d = half_at(b);
  for (int i = 0; i < 32; ++i) y[i] = scaled(d, static_cast<std::int8_t>(b[2 + i]));
}

/// A scale, perhaps a minimum, perhaps 32 fifth bits, and 32 nibbles.
template <bool HasMinimum, bool HasFifthBit>
void decode_small_block(Block b, float* y) {
  const float d = half_at(b);
  const float minimum = HasMinimum ? half_at(b + 2) : 0;
  const Block fifth = b + (HasMinimum ? 4 : 2);
  for (int i = 0; i < 32; ++i) {
    int code = field<4>(fifth + (HasFifthBit ? 4 : 0), 16, i);
    if (HasFifthBit) code |= field<1>(fifth, 1, i) << 4;
    y[i] = HasMinimum ? scaled(d, code) + minimum : scaled(d, code - (HasFifthBit ? 16 : 8));
  }
}

void decode_iq4_nl(Block b, float* y) {
  constexpr std::array levels{-127, -104, -83, -65, -49, -35, -22, -10,
                              1,    13,   25,  38,  53,  69,  89,  113};
  const float d = half_at(b);
  for (int i = 0; i < 32; ++i) y[i] = scaled(d, levels[field<4>(b + 2, 16, i)]);
}

void decode_q2_k(Block b, float* y) {
  const float d = half_at(b + 80);
  const float d_minimum = half_at(b + 82);
  for (int i = 0; i < 256; ++i) {
    y[i] = scaled(scaled(d, b[i / 16] & 15), field<2>(b + 16, 32, i)) -
           scaled(d_minimum, b[i / 16] >> 4);
  }
}

void decode_q3_k(Block b, float* y) {
  const float d = half_at(b + 108);
  for (int i = 0; i < 256; ++i) {
    const int scale = field<4>(b + 96, 8, i / 16) | field<2>(b + 104, 4, i / 16) << 4;
    const int code = field<2>(b + 32, 32, i) | field<1>(b, 32, i) << 2;
    y[i] = scaled(scaled(d, scale - 32), code - 4);
  }
}

/// Eight runs of 32, each with a 6-bit scale and a 6-bit minimum.
template <bool HasFifthBit>
void decode_q4_or_q5_k(Block b, float* y) {
  const Block packed = b + 4;
  for (int run = 0; run < 8; ++run) {
    const auto six_bits = [&](int which) {
      const int first = packed[4 * which + run % 4];
      return run < 4 ? first & 63 : (packed[4 + run] >> 4 * which & 15) | first >> 6 << 4;
    };
    const float scale = scaled(half_at(b), six_bits(0));
    const float minimum = scaled(half_at(b + 2), six_bits(1));
    for (int i = 32 * run; i < 32 * run + 32; ++i) {
      int code = field<4>(b + (HasFifthBit ? 48 : 16), 32, i);
      if (HasFifthBit) code |= field<1>(b + 16, 32, i) << 4;
      y[i] = scaled(scale, code) - minimum;
    }
  }
}

void decode_q6_k(Block b, float* y) {
  const float d = half_at(b + 208);
  for (int i = 0; i < 256; ++i) {
    const int code = field<4>(b, 64, i) | field<2>(b + 128, 32, i) << 4;
    y[i] = scaled(scaled(d, static_cast<std::int8_t>(b[192 + i / 16])), code - 32);
  }
}

constexpr GgmlType known_ggml_types[] = {{0, "F32", 1, 4, decode_one<DType::f32>},
                                         {1, "F16", 1, 2, decode_one<DType::f16>},
                                         {30, "BF16", 1, 2, decode_one<DType::bf16>},
                                         {2, "Q4_0", 32, 18, decode_small_block<false, false>},
                                         {3, "Q4_1", 32, 20, decode_small_block<true, false>},
                                         {6, "Q5_0", 32, 22, decode_small_block<false, true>},
                                         {7, "Q5_1", 32, 24, decode_small_block<true, true>},
                                         {8, "Q8_0", 32, 34, decode_q8_0},
                                         {10, "Q2_K", 256, 84, decode_q2_k},
                                         {11, "Q3_K", 256, 110, decode_q3_k},
                                         {12, "Q4_K", 256, 144, decode_q4_or_q5_k<false>},
                                         {13, "Q5_K", 256, 176, decode_q4_or_q5_k<true>},
                                         {14, "Q6_K", 256, 210, decode_q6_k},
                                         {20, "IQ4_NL", 32, 18, decode_iq4_nl}};

}  // namespace

void GgmlType::decode(const std::byte* blocks, std::span<float> values) const {
  for (Index i = 0; i < std::ssize(values) / block; ++i)
    decode_block(reinterpret_cast<Block>(blocks) + i * bytes, values.data() + i * block);
}

std::span<const GgmlType> ggml_types() { return known_ggml_types; }

}  // namespace step5
