#include "conformance/vectors/cases/draft.hpp"

namespace step5::vectors {

Draft::Draft(Case start, const Config& shapes, Seed seed, bool small)
    : config(shapes),
      is_small(small),
      case_(std::move(start)),
      seed_(seed),
      key_(distribution(seed, case_.id, 0, 0).key) {}

Matrix Draft::matrix(const std::string& name, DType type, const Shape& shape, double deviation,
                     double mean) const {
  const TensorSpec spec{name, type, shape};
  return draw_matrix(distribution(seed_, case_.id + "/" + name, mean, deviation), type,
                     spec.columns(), 0, spec.rows());
}

Rows& Draft::draw(const std::string& name, DType type, const Shape& shape, double deviation,
                  double mean) {
  const Tensor& tensor = case_.inputs[name] = {type, shape};
  Rows& rows = open_[name] = Rows(position_range(0, shape[0]), tensor.elements() / shape[0]);
  decode_floats(type, matrix(name, type, shape, deviation, mean).data, rows.values());
  return rows;
}

void Draft::draw_fixed(const std::string& name, DType type, const Shape& shape, double deviation,
                       double mean) {
  const Matrix values = matrix(name, type, shape, deviation, mean);
  case_.inputs[name] = {type, shape, {values.bytes().begin(), values.bytes().end()}};
}

void Draft::draw_bytes(const std::string& name, const Shape& shape) {
  Tensor& tensor = case_.inputs[name] = {DType::u8, shape};
  tensor.bytes.resize(tensor.elements());
  for (std::byte& byte : tensor.bytes) byte = static_cast<std::byte>(below(256));
}

void Draft::list(const std::string& name, const Shape& shape, const std::vector<Index>& ids) {
  case_.inputs[name] = Tensor::of(shape, std::vector<std::int32_t>(ids.begin(), ids.end()));
}

Positions Draft::positions(Positions wanted) {
  std::erase_if(wanted, [](Index position) { return position < 0; });
  std::ranges::sort(wanted);
  wanted.erase(std::unique(wanted.begin(), wanted.end()), wanted.end());
  list("positions", {std::ssize(wanted)}, wanted);
  return wanted;
}

void Draft::scatter(const std::string& name, const std::vector<Index>& rows, Index extent) {
  case_.inputs.at(name).rows = rows;
  case_.inputs.at(name).extent = extent;
}

Index Draft::below(Index end) { return static_cast<Index>(random_bits(key_, draws_++) % end); }

// std::shuffle differs between libraries.
std::vector<Index> Draft::shuffled(std::vector<Index> items) {
  for (Index i = std::ssize(items); i > 1; --i) std::swap(items[i - 1], items[below(i)]);
  return items;
}

Positions Draft::some_of(const std::vector<Index>& items, Index count) {
  Positions some = shuffled(items);
  some.resize(std::min(count, std::ssize(items)));
  std::ranges::sort(some);
  return some;
}

const LayerConfig& Draft::layer(bool full_attention) const {
  const auto found = std::ranges::find(config.layers, full_attention, &LayerConfig::full_attention);
  return found == config.layers.end() ? config.layers.front() : *found;
}

Case Draft::finish() {
  for (const auto& [name, rows] : open_) {
    Tensor& tensor = case_.inputs.at(name);
    tensor.bytes = Tensor::of(tensor.type, tensor.shape, rows.values()).bytes;
  }
  return std::move(case_);
}

void scale_rows(Rows& rows, const std::vector<float>& factors) {
  for (Index row = 0; row < rows.size(); ++row) {
    for (float& value : rows[row]) value *= factors[row % factors.size()];
  }
}

void cycle(std::span<float> out, const std::vector<float>& values, Index repeats) {
  for (Index i = 0; i < std::ssize(out); ++i) out[i] = values[i / repeats % values.size()];
}

}  // namespace step5::vectors
