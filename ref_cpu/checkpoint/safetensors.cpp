#include "ref_cpu/checkpoint/safetensors.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cstring>
#include <functional>
#include <numeric>

#include "ref_cpu/base/error.hpp"
#include "ref_cpu/base/json.hpp"
#include "ref_cpu/base/limits.hpp"
#include "ref_cpu/base/mistaken_file.hpp"

namespace step5 {
namespace {

constexpr Index length_bytes = 8;

std::string_view header_of(std::span<const std::byte> file, const std::string& origin) {
  const std::string_view text(reinterpret_cast<const char*>(file.data()), file.size());
  std::uint64_t length = 0;
  if (text.size() > length_bytes) std::memcpy(&length, text.data(), length_bytes);
  // A valid length may spell another format's signature.
  if (length == 0 || length > text.size()) refuse_mistaken_file(text, origin, "a safetensors file");
  const bool is_too_long = length > limits::header_bytes;
  if (is_too_long && length <= text.size() - length_bytes && text[length_bytes] == '{') {
    throw InputError("{}: has a header of {} bytes, expected at most {}", origin, length,
                     limits::header_bytes);
  }
  if (length == 0 || is_too_long) {
    throw InputError("{}: has no safetensors header, expected a safetensors file", origin);
  }
  if (length > text.size() - length_bytes) {
    throw InputError("{}: is truncated: it has {} bytes, expected {} for the header alone", origin,
                     text.size(), length + length_bytes);
  }
  return text.substr(length_bytes, length);
}

Index bits_in_value(DType type) {
  if (type == DType::f4) return 4;
  return type == DType::f6_e2m3 || type == DType::f6_e3m2 ? 6 : 8 * size_of(type);
}

/// A header counts values, and a TensorSpec whole bytes.
Shape shape_in_header(TensorSpec spec) {
  const Index bits = bits_in_value(spec.type);
  if (bits < 8 && !spec.shape.empty()) spec.shape.back() = spec.shape.back() * 8 / bits;
  return spec.shape;
}

TensorSpec parse_spec(const std::string& name, const JsonField& entry) {
  const std::optional<DType> type = dtype_named(entry["dtype"].string());
  if (!type) entry["dtype"].fail("a float or integer type such as F32, BF16, F8_E4M3 or I32");
  TensorSpec spec{name, *type, {}};
  const JsonField shape = entry["shape"];
  if (shape.list_size() > limits::axes) shape.fail(fmt::format("at most {} axes", limits::axes));
  Index room = limits::elements;
  for (Index axis = 0; axis < shape.list_size(); ++axis) {
    spec.shape.push_back(shape[axis].integer(0, room));
    room /= std::max<Index>(spec.shape.back(), 1);
  }
  const Index bits = bits_in_value(*type);
  if (bits >= 8) return spec;
  if (spec.columns() * bits % 8 != 0) spec.shape = {spec.elements()};
  spec.shape.back() = ceil_div(spec.shape.back() * bits, 8);
  return spec;
}

void refuse_overlaps(const std::map<std::string, StoredTensor>& tensors,
                     const std::string& origin) {
  std::vector<const StoredTensor*> by_address;
  for (const auto& [name, tensor] : tensors) {
    if (tensor.data != nullptr && tensor.spec.bytes() > 0) by_address.push_back(&tensor);
  }
  std::ranges::sort(by_address, {}, &StoredTensor::data);
  for (std::size_t i = 1; i < by_address.size(); ++i) {
    const StoredTensor& before = *by_address[i - 1];
    if (before.data + before.spec.bytes() <= by_address[i]->data) continue;
    throw InputError("{}: tensors {} and {} overlap, expected separate data_offsets", origin,
                     printable(before.spec.name), printable(by_address[i]->spec.name));
  }
}

}  // namespace

Index TensorSpec::elements() const {
  return std::accumulate(shape.begin(), shape.end(), Index{1}, std::multiplies());
}

std::string TensorSpec::describe() const {
  return fmt::format("{} [{}]", name_of(type), fmt::join(shape_in_header(*this), ", "));
}

void TensorSpec::require_readable(std::string_view origin) const {
  if (is_readable(type)) return;
  throw InputError("{} is {}, expected a type such as F32, BF16, F8_E4M3 or I32", origin,
                   describe());
}

std::vector<float> StoredTensor::floats() const {
  std::vector<float> values(spec.elements());
  decode_floats(spec.type, data, values);
  return values;
}

std::vector<Index> StoredTensor::integers() const {
  spec.require_readable("tensor " + printable(spec.name));
  std::vector<Index> values(spec.elements());
  decode_integers(spec.type, data, values, limits::elements);
  return values;
}

SafetensorsFile::SafetensorsFile(Path path, Truncation truncation)
    : path_(std::move(path)), file_(path_) {
  const std::string origin = path_.string();
  const std::string_view text = header_of(file_.bytes(), origin);
  const std::span<const std::byte> data = file_.bytes().subspan(length_bytes + text.size());
  const Json header = parse_json_object(text, origin);
  const Index data_start = length_bytes + std::ssize(text);
  whole_bytes_ = data_start;

  for (const auto& [name, value] : header.items()) {
    const JsonField entry(value, origin, printable(name));
    if (name == "__metadata__") {
      if (value.is_null()) continue;
      for (const auto& [key, item] : entry.object().items()) {
        metadata_[key] = item.is_string() ? item.get<std::string>() : item.dump();
      }
      continue;
    }
    const TensorSpec spec = parse_spec(name, entry);
    const Index begin = entry["data_offsets"][0].integer(0, limits::elements);
    const Index end = entry["data_offsets"][1].integer(begin, limits::elements);
    if (end - begin != spec.bytes()) {
      throw InputError("{}: tensor {} has {} bytes, expected {} for {}", origin, printable(name),
                       end - begin, spec.bytes(), spec.describe());
    }
    whole_bytes_ = std::max(whole_bytes_, data_start + end);
    const bool is_cut = end > std::ssize(data);
    if (is_cut && truncation == Truncation::refused) {
      throw InputError("{}: is truncated: it has {} bytes of data, expected {} for tensor {}",
                       origin, data.size(), end, printable(name));
    }
    tensors_.emplace(name, StoredTensor{spec, is_cut ? nullptr : data.data() + begin});
  }
  refuse_overlaps(tensors_, origin);
}

const StoredTensor* SafetensorsFile::find(const std::string& name) const {
  const auto found = tensors_.find(name);
  return found == tensors_.end() ? nullptr : &found->second;
}

const StoredTensor& SafetensorsFile::at(const std::string& name) const {
  if (const StoredTensor* tensor = find(name)) return *tensor;
  throw InputError("{}: tensor {} is missing, expected it in this file", path_.string(), name);
}

SafetensorsWriter::SafetensorsWriter(const Path& path, std::vector<TensorSpec> tensors,
                                     const Metadata& metadata, const Path& draft)
    : file_(path, draft) {
  // Widest types first keeps every tensor aligned without the holes that the format forbids.
  std::ranges::stable_sort(tensors, std::greater(), [](const auto& t) { return size_of(t.type); });
  Json header = Json::object();
  if (!metadata.empty()) header["__metadata__"] = metadata;
  Index offset = 0;
  for (const TensorSpec& tensor : tensors) {
    const Index end = offset + tensor.bytes();
    header[tensor.name] = {{"dtype", name_of(tensor.type)},
                           {"shape", shape_in_header(tensor)},
                           {"data_offsets", {offset, end}}};
    extents_[tensor.name] = {tensor.type, offset, end};
    offset = end;
  }
  std::string text = header.dump(-1, ' ', false, Json::error_handler_t::replace);
  text.resize(ceil_div(std::ssize(text), length_bytes) * length_bytes, ' ');
  const std::uint64_t length = text.size();
  file_.write_at(0, std::as_bytes(std::span(&length, 1)));
  file_.write_at(length_bytes, std::as_bytes(std::span(text)));
  data_start_ = length_bytes + std::ssize(text);
}

void SafetensorsWriter::append(const std::string& name, std::span<const std::byte> bytes) {
  Extent& extent = extents_.at(name);
  if (extent.next + std::ssize(bytes) > extent.end) throw std::logic_error(name + " is overfull");
  file_.write_at(data_start_ + extent.next, bytes);
  extent.next += std::ssize(bytes);
}

void SafetensorsWriter::append(const std::string& name, std::span<const float> values) {
  const DType type = extents_.at(name).type;
  if (type == DType::i32) {
    const std::vector<std::int32_t> integers(values.begin(), values.end());
    return append(name, std::as_bytes(std::span(integers)));
  }
  std::vector<std::byte> bytes(values.size() * size_of(type));
  encode_floats(type, values, bytes.data());
  append(name, bytes);
}

void SafetensorsWriter::keep(const std::string& name) {
  Extent& extent = extents_.at(name);
  extent.next = extent.end;
}

void SafetensorsWriter::commit() {
  for (const auto& [name, extent] : extents_) {
    if (extent.next != extent.end) throw std::logic_error(name + " was not filled");
  }
  file_.commit();
}

std::vector<Path> safetensors_in(const Path& path) {
  std::error_code told_on_opening;
  if (!std::filesystem::is_directory(path, told_on_opening)) return {path};
  std::vector<Path> files;
  for (const auto& entry : std::filesystem::directory_iterator(path)) {
    const bool is_hidden = entry.path().filename().string().starts_with('.');
    if (entry.path().extension() == ".safetensors" && !is_hidden) files.push_back(entry.path());
  }
  std::ranges::sort(files);
  return files;
}

std::string printable(std::string_view text) {
  std::string result;
  for (const char c : text) {
    const auto byte = static_cast<unsigned char>(c);
    result += byte < 0x20 || byte == 0x7F ? fmt::format("\\x{:02x}", byte) : std::string(1, c);
  }
  return result;
}

}  // namespace step5
