// The element types of safetensors files, and conversion to and from them.
#pragma once

#include <cstddef>
#include <optional>
#include <span>
#include <string_view>

#include "ref_cpu/base/index.hpp"

namespace step5 {

enum class DType {
  f64,
  f32,
  f16,
  bf16,
  e4m3,
  e5m2,
  i64,
  i32,
  i16,
  i8,
  u64,
  u32,
  u16,
  u8,
  boolean,
  // These can be copied but not read. Where values are narrower than a byte, an element is a byte.
  e8m0,
  e4m3_fnuz,
  e5m2_fnuz,
  c64,
  f4,
  f6_e2m3,
  f6_e3m2
};

/// The name in a safetensors header, such as "F8_E4M3".
std::string_view name_of(DType type);
std::optional<DType> dtype_named(std::string_view name);
Index size_of(DType type);
bool is_float(DType type);

bool is_readable(DType type);

/// Reads elements of a float type. `bytes` need not be aligned.
void decode_floats(DType type, const std::byte* bytes, std::span<float> values);

/// Reads elements of an integer type. An element of all ones is −1 in unsigned types too, unless
/// it is below `id_count` and so a valid id.
void decode_integers(DType type, const std::byte* bytes, std::span<Index> values,
                     Index id_count = 0);

/// Rounds to F32, BF16 or E4M3 and writes the elements. NaN is written in its canonical form.
void encode_floats(DType type, std::span<const float> values, std::byte* bytes);

}  // namespace step5
