#include "ref_cuda/memory/tensor.hpp"

#include "ref_cpu/base/error.hpp"

namespace step5::cuda {
namespace {

template <class Element, class Convert>
Memory upload_as(const Stream& stream, const Rows& rows, DType type, Convert convert) {
  std::vector<Element> elements(rows.values().size());
  for (Index i = 0; i < std::ssize(elements); ++i) {
    const float value = rows.values()[i];
    elements[i] = convert(value);
    if (static_cast<float>(elements[i]) == value || (is_nan(value) && is_float(type))) continue;
    throw InputError("an input at position {} is {}, expected a value of type {}",
                     rows.position(i / rows.width()), value, name_of(type));
  }
  return stream.upload<Element>(elements);
}

template <class Element>
void download_as(const Stream& stream, const Memory& memory, std::span<float> values) {
  std::vector<Element> elements(values.size());
  stream.read(memory, std::as_writable_bytes(std::span(elements)));
  std::ranges::transform(elements, values.begin(), [](Element e) { return static_cast<float>(e); });
}

}  // namespace

Places::Places(const Stream& stream, const Positions& positions)
    : first_(positions.empty() ? 0 : positions.front()), count_(std::ssize(positions)) {
  if (positions.empty() || positions.back() == last()) return;
  scattered_ = std::make_shared<Scattered>(Scattered{positions, stream.upload<Index>(positions)});
}

Index Places::row_of(Index position) const {
  if (consecutive()) return position - first_;
  return std::ranges::lower_bound(scattered_->host, position) - scattered_->host.begin();
}

Positions Places::on_host() const {
  return scattered_ ? scattered_->host : position_range(first_, first_ + count_);
}

RowPositions Places::on_device() const {
  return {count_, first_, scattered_ ? scattered_->device.as<Index>() : nullptr};
}

const Memory& Tensor::typed(DType expected) const {
  if (type != expected) throw std::logic_error("a device tensor has another type than its op's");
  return memory;
}

Tensor allocate(const Stream& stream, Places places, Index width, DType type) {
  Tensor tensor{std::move(places), width, type};
  tensor.memory = stream.allocate(tensor.rows() * tensor.row_bytes());
  return tensor;
}

Tensor upload(const Stream& stream, const Rows& rows, DType type) {
  Tensor tensor{Places(stream, rows.positions()), rows.width(), type};
  if (type == DType::f32) {
    tensor.memory = stream.upload(rows.values());
  } else if (type == DType::bf16) {
    tensor.memory = upload_as<Bf16>(stream, rows, type, [](float value) { return Bf16(value); });
  } else {
    tensor.memory = upload_as<int>(stream, rows, type, [](float id) {
      return std::abs(id) <= 0x1p24F ? static_cast<int>(id) : 0;
    });
  }
  return tensor;
}

Rows download(const Stream& stream, const Tensor& tensor) {
  Rows rows(tensor.places.on_host(), tensor.width);
  if (tensor.type == DType::f32) {
    stream.read(tensor.memory, std::as_writable_bytes(rows.values()));
  } else if (tensor.type == DType::bf16) {
    download_as<Bf16>(stream, tensor.memory, rows.values());
  } else {
    download_as<int>(stream, tensor.memory, rows.values());
  }
  return rows;
}

Tensor select(const Stream& stream, const Tensor& tensor, const Positions& wanted) {
  const auto row_at = [&](Index position) {
    return tensor.memory.from(tensor.places.row_of(position) * tensor.row_bytes());
  };
  const Places places(stream, wanted);
  if (places.consecutive()) return {places, tensor.width, tensor.type, row_at(places.first())};

  Tensor result = allocate(stream, places, tensor.width, tensor.type);
  for (Index row = 0; row < result.rows(); ++row) {
    stream.copy(result.memory.from(row * result.row_bytes()), row_at(wanted[row]),
                result.row_bytes());
  }
  return result;
}

}  // namespace step5::cuda
