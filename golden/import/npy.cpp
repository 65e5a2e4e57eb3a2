#include "golden/import/npy.hpp"

#include <algorithm>
#include <charconv>
#include <cstring>
#include <numeric>

#include "ref_cpu/base/error.hpp"
#include "ref_cpu/base/limits.hpp"
#include "ref_cpu/base/mistaken_file.hpp"

namespace step5 {
namespace {

constexpr std::string_view numpy_magic = "\x93NUMPY";

std::string_view text_of(std::span<const std::byte> file) {
  return {reinterpret_cast<const char*>(file.data()), file.size()};
}

/// The header is a Python dict. Returns the rest of it from the value of `key` on.
std::string_view header_value(std::string_view header, const std::string& key,
                              const std::string& origin) {
  const std::size_t colon =
      header.find(':', std::min(header.find("'" + key + "'"), header.find('"' + key + '"')));
  const std::size_t start = colon == header.npos ? colon : header.find_first_not_of(' ', colon + 1);
  if (start != header.npos) return header.substr(start);
  throw InputError("{}: the header has no {}, expected a .npy file", origin, key);
}

Shape parse_npy_shape(std::string_view text, const std::string& origin) {
  Shape shape;
  Index room = limits::elements;
  for (std::size_t at = 1; text.starts_with('(') && at < text.size();) {
    if (text[at] == ')') return shape;
    if (text[at] == ' ' || text[at] == ',') {
      ++at;
      continue;
    }
    Index axis = 0;
    const auto [end, error] = std::from_chars(text.begin() + at, text.end(), axis);
    if (error != std::errc() || axis < 0 || axis > room) break;
    if (std::ssize(shape) == limits::axes) {
      throw InputError("{}: the shape is too long, expected at most {} axes", origin, limits::axes);
    }
    shape.push_back(axis);
    room /= std::max<Index>(axis, 1);
    at = end - text.begin();
  }
  throw InputError("{}: the shape is {}, expected a tuple of sizes", origin,
                   printable(text.substr(0, std::min<std::size_t>(text.find(')'), 40) + 1)));
}

/// `code` is such as "<f4".
DType npy_type(std::string_view code, std::optional<DType> opaque, const std::string& origin) {
  if (code.size() == 3 && std::string_view("<>|=").find(code[0]) != code.npos) {
    const int bytes = code[2] - '0';
    if (code[1] == 'V' && opaque && size_of(*opaque) == bytes) return *opaque;
    const char kind = code[1] == 'f' ? 'F' : code[1] == 'i' ? 'I' : code[1] == 'u' ? 'U' : '?';
    if (const auto type = dtype_named(fmt::format("{}{}", kind, 8 * bytes))) return *type;
  }
  throw InputError("{}: the array's type is \"{}\", expected floats or integers{}", origin,
                   printable(code.substr(0, 20)),
                   code.find('V') == 1 ? "; NumPy does not record BF16 or FP8" : "");
}

}  // namespace

bool is_npy(std::span<const std::byte> file) { return text_of(file).starts_with(numpy_magic); }

NpyArray::NpyArray(std::span<const std::byte> file, const std::string& origin,
                   std::optional<DType> opaque) {
  constexpr std::size_t length_at = 8;  // after the magic and the version
  const std::string_view text = text_of(file);
  if (!is_npy(file) || text.size() < length_at + 4) {
    if (!is_npy(file)) refuse_mistaken_file(text, origin, "a .npy file");
    throw InputError("{}: has no NumPy header, expected a .npy file", origin);
  }
  const std::size_t length_bytes = text[numpy_magic.size()] == 1 ? 2 : 4;
  std::uint32_t length = 0;
  std::memcpy(&length, &text[length_at], length_bytes);
  const std::string_view header = text.substr(length_at + length_bytes, length);
  const std::span<const std::byte> data = file.subspan(length_at + length_bytes + header.size());

  const std::string_view descr = header_value(header, "descr", origin);
  const std::string_view code = descr.substr(1, descr.find(descr[0], 1) - 1);
  spec_ = {"", npy_type(code, opaque, origin),
           parse_npy_shape(header_value(header, "shape", origin), origin)};
  if (std::ssize(data) != spec_.bytes()) {
    throw InputError("{}: has {} bytes of data, expected {} for {}", origin, data.size(),
                     spec_.bytes(), spec_.describe());
  }

  data_ = data.data();
  const Index size = size_of(spec_.type);
  if (header_value(header, "fortran_order", origin).starts_with("True")) {
    std::vector<Index> backwards(spec_.shape.size());
    std::iota(backwards.rbegin(), backwards.rend(), 0);
    reordered_ = transposed(data_, size, {spec_.shape.rbegin(), spec_.shape.rend()}, backwards);
  }
  if (code[0] != '>') return;
  if (reordered_.empty()) reordered_.assign(data.begin(), data.end());
  for (auto at = reordered_.begin(); at != reordered_.end(); at += size)
    std::reverse(at, at + size);
}

std::vector<std::byte> transposed(const std::byte* data, Index size, const Shape& shape,
                                  const std::vector<Index>& order) {
  Shape strides(shape.size(), size);
  for (Index axis = std::ssize(shape) - 1; axis > 0; --axis)
    strides[axis - 1] = strides[axis] * shape[axis];
  const Index elements = TensorSpec{"", DType::u8, shape}.elements();
  std::vector<std::byte> result(elements * size);
  for (Index i = 0; i < elements; ++i) {
    Index offset = 0;
    Index rest = i;
    for (Index place = std::ssize(order) - 1; place >= 0; --place) {
      offset += rest % shape[order[place]] * strides[order[place]];
      rest /= shape[order[place]];
    }
    std::memcpy(&result[i * size], data + offset, size);
  }
  return result;
}

}  // namespace step5
