#include "ref_cpu/formats/dtype.hpp"

#include <array>
#include <bit>
#include <stdexcept>

#include "ref_cpu/base/error.hpp"
#include "ref_cpu/formats/numbers.hpp"

namespace step5 {
namespace {

static_assert(std::endian::native == std::endian::little, "files and hashes are little-endian");

struct TypeInfo {
  std::string_view name;
  Index size;
};

// In the order of DType.
// clang-format off
constexpr std::array<TypeInfo, 22> types{{
    {"F64", 8}, {"F32", 4}, {"F16", 2}, {"BF16", 2}, {"F8_E4M3", 1}, {"F8_E5M2", 1},
    {"I64", 8}, {"I32", 4}, {"I16", 2}, {"I8", 1},
    {"U64", 8}, {"U32", 4}, {"U16", 2}, {"U8", 1}, {"BOOL", 1},
    {"F8_E8M0", 1}, {"F8_E4M3FNUZ", 1}, {"F8_E5M2FNUZ", 1}, {"C64", 8},
    {"F4", 1}, {"F6_E2M3", 1}, {"F6_E3M2", 1}}};
// clang-format on

float decode_f16(std::uint16_t code) {
  const int exponent = code >> 10 & 0x1F;
  const int fraction = code & 0x3FF;
  float size = std::ldexp(static_cast<float>(fraction), -24);
  if (exponent > 0) size = std::ldexp(static_cast<float>(fraction + 0x400), exponent - 25);
  if (exponent == 0x1F) size = fraction == 0 ? infinity() : canonical_nan();
  return code >> 15 != 0 ? -size : size;
}

template <class Code, class Value, class Convert>
void read_each(const std::byte* bytes, std::span<Value> values, Convert convert) {
  for (std::size_t i = 0; i < values.size(); ++i) {
    Code code;
    std::memcpy(&code, bytes + i * sizeof code, sizeof code);
    values[i] = static_cast<Value>(convert(code));
  }
}

template <class Convert>
void write_each(std::span<const float> values, std::byte* bytes, Convert convert) {
  for (std::size_t i = 0; i < values.size(); ++i) {
    const auto code = convert(values[i]);
    std::memcpy(bytes + i * sizeof code, &code, sizeof code);
  }
}

constexpr auto unchanged = [](auto code) { return code; };

}  // namespace

std::string_view name_of(DType type) { return types.at(static_cast<int>(type)).name; }
Index size_of(DType type) { return types.at(static_cast<int>(type)).size; }
bool is_float(DType type) { return type <= DType::e5m2; }
bool is_readable(DType type) { return type <= DType::boolean; }

std::optional<DType> dtype_named(std::string_view name) {
  for (std::size_t i = 0; i < types.size(); ++i) {
    if (types[i].name == name) return static_cast<DType>(i);
  }
  return std::nullopt;
}

void decode_floats(DType type, const std::byte* bytes, std::span<float> values) {
  switch (type) {
    case DType::f64:
      return read_each<double>(bytes, values, unchanged);
    case DType::f32:
      return read_each<float>(bytes, values, unchanged);
    case DType::f16:
      return read_each<std::uint16_t>(bytes, values, decode_f16);
    case DType::bf16:
      return read_each<std::uint16_t>(bytes, values, [](auto code) { return decode_bf16(code); });
    case DType::e4m3:
      return read_each<std::uint8_t>(bytes, values, [](auto code) { return decode_e4m3(code); });
    case DType::e5m2:  // the upper half of an F16
      return read_each<std::uint8_t>(bytes, values,
                                     [](auto code) { return decode_f16(code << 8); });
    default:
      throw std::logic_error("decode_floats needs a float type");
  }
}

void decode_integers(DType type, const std::byte* bytes, std::span<Index> values, Index id_count) {
  const auto ones_are_negative = [id_count](auto code) {
    const auto value = static_cast<Index>(code);
    return code == static_cast<decltype(code)>(-1) && value >= id_count ? -1 : value;
  };
  switch (type) {
    case DType::i64:
    case DType::u64:
      return read_each<std::int64_t>(bytes, values, unchanged);
    case DType::i32:
      return read_each<std::int32_t>(bytes, values, unchanged);
    case DType::i16:
      return read_each<std::int16_t>(bytes, values, unchanged);
    case DType::i8:
      return read_each<std::int8_t>(bytes, values, [](std::int8_t code) { return int{code}; });
    case DType::u32:
      return read_each<std::uint32_t>(bytes, values, ones_are_negative);
    case DType::u16:
      return read_each<std::uint16_t>(bytes, values, ones_are_negative);
    case DType::u8:
    case DType::boolean:
      return read_each<std::uint8_t>(bytes, values, ones_are_negative);
    default:
      if (!is_readable(type))
        throw InputError("values are {}, expected a type such as F32, BF16 or I32", name_of(type));
      throw std::logic_error("decode_integers needs an integer type");
  }
}

void encode_floats(DType type, std::span<const float> values, std::byte* bytes) {
  switch (type) {
    case DType::f32:
      return write_each(values, bytes, [](float x) { return is_nan(x) ? canonical_nan() : x; });
    case DType::bf16:
      return write_each(values, bytes, [](float x) { return encode_bf16(x); });
    case DType::e4m3:
      return write_each(values, bytes, [](float x) { return encode_e4m3(x); });
    default:
      throw std::logic_error("encode_floats writes F32, BF16 and E4M3");
  }
}

}  // namespace step5
