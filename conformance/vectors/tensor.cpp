#include <sys/mman.h>

#include <algorithm>
#include <cmath>
#include <cstring>

#include "conformance/vectors/operands.hpp"

namespace step5::vectors {
namespace {

void require_count(const Tensor& tensor, std::size_t values) {
  if (static_cast<Index>(values) == tensor.elements()) return;
  throw InputError("{} values were given, expected {} for {}", values, tensor.elements(),
                   describe(tensor));
}

void require_kind(const Tensor& tensor, bool floats) {
  require_sound(tensor, "a tensor");
  if (is_float(tensor.type) == floats) return;
  throw InputError("a tensor is {}, expected {} type", describe(tensor),
                   floats ? "a float" : "an integer");
}

double setting_of(const Case& problem, const std::string& name) {
  const auto found = problem.settings.find(name);
  if (found != problem.settings.end()) return found->second;
  throw InputError("{}: setting {} is missing, expected a number", label_of(problem), name);
}

}  // namespace

Tensor Tensor::of(DType type, std::vector<Index> shape, std::span<const float> values) {
  Tensor tensor{type, std::move(shape)};
  if (type != DType::f32 && type != DType::bf16 && type != DType::e4m3) {
    throw InputError("floats cannot be rounded to {}, expected F32, BF16 or F8_E4M3",
                     name_of(type));
  }
  require_count(tensor, values.size());
  tensor.bytes.resize(values.size() * size_of(type));
  encode_floats(type, values, tensor.bytes.data());
  return tensor;
}

Tensor Tensor::of(std::vector<Index> shape, std::span<const std::int32_t> values) {
  const auto bytes = std::as_bytes(values);
  Tensor tensor{DType::i32, std::move(shape), {bytes.begin(), bytes.end()}};
  require_count(tensor, values.size());
  return tensor;
}

Index Tensor::elements() const { return TensorSpec{"", type, shape}.elements(); }

std::vector<float> Tensor::floats() const {
  require_kind(*this, true);
  std::vector<float> values(elements());
  decode_floats(type, bytes.data(), values);
  return values;
}

std::vector<std::int32_t> Tensor::integers() const {
  require_kind(*this, false);
  std::vector<Index> wide(elements());
  decode_integers(type, bytes.data(), wide, INT32_MAX);
  std::vector<std::int32_t> values(wide.size());
  std::ranges::transform(wide, values.begin(), [](Index value) {
    return static_cast<std::int32_t>(std::clamp<Index>(value, INT32_MIN, INT32_MAX));
  });
  return values;
}

Buffer::Buffer(const Tensor& tensor) {
  require_sound(tensor, "a tensor");
  if (tensor.bytes.empty()) return;
  const Index given = std::ssize(tensor.bytes);
  const Index row_bytes = tensor.rows.empty() ? given : given / tensor.shape[0];
  const Index size = tensor.rows.empty() ? given : tensor.extent * row_bytes;
  // An offset that wraps to a negative one then reads zeros, and is judged instead of crashing.
  const Index margin = size > INT32_MAX ? size_of(tensor.type) << 31 : 0;

  void* start = mmap(nullptr, margin + size, PROT_READ | PROT_WRITE,
                     MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (start == MAP_FAILED) {
    throw EnvironmentError("cannot reserve {} MiB of address space: {}", (margin + size) >> 20,
                           std::strerror(errno));
  }
  mapping_.reset(start, [length = margin + size](void* mapped) { munmap(mapped, length); });
  madvise(start, margin + size, MADV_NOHUGEPAGE);  // scattered rows would each take 2 MiB
  std::byte* data = static_cast<std::byte*>(start) + margin;
  for (Index i = 0; i < given / row_bytes; ++i) {
    std::memcpy(data + (tensor.rows.empty() ? 0 : tensor.rows[i]) * row_bytes,
                &tensor.bytes[i * row_bytes], row_bytes);
  }
  bytes_ = {data, static_cast<std::size_t>(size)};
}

const Tensor& Case::input(const std::string& name) const {
  const auto found = inputs.find(name);
  if (found != inputs.end()) return found->second;
  throw InputError("{}: input {} is missing, expected a tensor", label_of(*this), name);
}

float Case::number(const std::string& setting) const {
  return static_cast<float>(setting_of(*this, setting));
}

Index Case::count(const std::string& setting) const {
  const double value = setting_of(*this, setting);
  if (value >= 0 && value <= max_id && value == std::floor(value)) return std::llround(value);
  throw InputError("{}: setting {} is {}, expected a whole number from 0 to {}", label_of(*this),
                   setting, value, max_id);
}

}  // namespace step5::vectors
