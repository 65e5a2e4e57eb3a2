#include "conformance/vectors/operands.hpp"

#include <fmt/format.h>

#include <cmath>
#include <cstring>

#include "ref_cpu/formats/nvfp4.hpp"

namespace step5::vectors {
namespace {

constexpr Index max_tensor_elements = Index{1} << 40;
constexpr const char* zeros_name = "zeros";

bool ascends_below(const std::vector<Index>& list, Index end) {
  return std::ranges::adjacent_find(list, std::greater_equal()) == list.end() &&
         (list.empty() || (list.front() >= 0 && list.back() < end));
}

Shape whole_shape(const Tensor& tensor) {
  Shape shape = tensor.shape;
  if (!tensor.rows.empty()) shape[0] = tensor.extent;
  return shape;
}

/// Where row `row` of the whole tensor is among the given ones, or −1.
Index place_of(const Tensor& tensor, Index row) {
  if (tensor.rows.empty()) return row;
  const auto found = std::ranges::lower_bound(tensor.rows, row);
  return found != tensor.rows.end() && *found == row ? found - tensor.rows.begin() : -1;
}

}  // namespace

std::string describe(const Tensor& tensor) {
  return TensorSpec{"", tensor.type, tensor.shape}.describe();
}

std::string label_of(const Case& problem) {
  return printable(problem.id.empty() ? problem.op : problem.id);
}

void require_sound(const Tensor& tensor, const std::string& origin) {
  if (!tensor.rows.empty() && (tensor.shape.empty() || std::ssize(tensor.rows) != tensor.shape[0] ||
                               !ascends_below(tensor.rows, tensor.extent))) {
    throw InputError("{} is {} with {} places, expected one for each row, ascending and below {}",
                     origin, describe(tensor), tensor.rows.size(), tensor.extent);
  }
  Index room = max_tensor_elements;
  for (const Index axis : whole_shape(tensor)) {
    if (axis < 0 || axis > room) {
      throw InputError("{} has an axis of {}, expected 0 to {}", origin, axis, room);
    }
    room /= std::max<Index>(axis, 1);
  }
  if (std::ssize(tensor.bytes) != tensor.elements() * size_of(tensor.type)) {
    throw InputError("{} has {} bytes, expected {} for {}", origin, tensor.bytes.size(),
                     tensor.elements() * size_of(tensor.type), describe(tensor));
  }
}

Shape Operands::shape(const std::string& name, DType type, const Shape& pattern) {
  const Tensor& tensor = case_.input(name);
  used_inputs_.insert(name);
  require_sound(tensor, fmt::format("{}: input {}", label_of(case_), name));
  Shape whole = whole_shape(tensor);
  const auto fits = [](Index axis, Index wanted) {
    return axis > 0 && (wanted == any_length || axis == wanted);
  };
  if (tensor.type == type && std::ranges::equal(whole, pattern, fits)) return whole;
  std::vector<std::string> axes;
  for (const Index axis : pattern)
    axes.push_back(axis == any_length ? "any" : std::to_string(axis));
  fail("input {} is {}, expected {} [{}]", name, TensorSpec{"", tensor.type, whole}.describe(),
       name_of(type), fmt::join(axes, ", "));
}

Index Operands::count(const std::string& setting, Index least, Index most) {
  used_settings_.insert(setting);
  const Index value = case_.count(setting);
  if (value >= least && value <= most) return value;
  fail("setting {} is {}, expected {} to {}", setting, value, least, most);
}

float Operands::positive(const std::string& setting) {
  used_settings_.insert(setting);
  const float value = case_.number(setting);
  if (value > 0 && std::isfinite(value)) return value;
  fail("setting {} is {}, expected a positive number", setting, value);
}

std::vector<Index> Operands::ids(const std::string& name, const Shape& pattern, Index least,
                                 Index end) {
  shape(name, DType::i32, pattern);
  if (!case_.input(name).rows.empty()) fail("input {} is given in part, expected all of it", name);
  const std::vector<std::int32_t> values = case_.input(name).integers();
  for (const Index id : values) {
    if (id < least || id >= end)
      fail("input {} holds {}, expected {} to {}", name, id, least, end - 1);
  }
  return {values.begin(), values.end()};
}

const Positions& Operands::read_positions() {
  positions_ = ids("positions", {any_length}, 0, max_id);
  if (!ascends_below(positions_, max_id))
    fail("input positions is unsorted, expected it to ascend");
  return positions_;
}

Shape Operands::with_row_axis(const std::string& name, Shape row) {
  row.insert(row.begin(), positions_.empty() ? any_length : std::ssize(positions_));
  if (positions_.empty())
    positions_ = position_range(0, shape(name, case_.input(name).type, row)[0]);
  return row;
}

Rows Operands::filled(const std::string& name, Positions positions) const {
  const Tensor& tensor = case_.input(name);
  if (!tensor.rows.empty()) fail("input {} is given in part, expected all of it", name);
  Rows rows(std::move(positions), tensor.elements() / tensor.shape[0]);
  decode_floats(tensor.type, tensor.bytes.data(), rows.values());
  if (std::ranges::all_of(rows.values(), [](float x) { return std::isfinite(x); })) return rows;
  fail("input {} holds NaN or infinity, expected finite values", name);
}

Rows Operands::rows(const std::string& name, DType type, Shape row) {
  shape(name, type, with_row_axis(name, std::move(row)));
  return filled(name, positions_);
}

Rows Operands::table(const std::string& name, DType type, const Shape& pattern) {
  return filled(name, position_range(0, shape(name, type, pattern)[0]));
}

Rows Operands::id_rows(const std::string& name, Shape row, Index least, Index end) {
  const std::vector<Index> values =
      ids(name, with_row_axis(name, std::move(row)), least, std::min(end, max_id));
  Rows rows(positions_, std::ssize(values) / std::ssize(positions_));
  std::ranges::copy(values, rows.values().begin());
  return rows;
}

Rows Operands::cache(const std::string& name, const Shape& row) {
  const Index slots = shape(name, DType::bf16, {any_length, row[0], row[1]})[0];
  const Tensor& tensor = case_.input(name);
  const Index page = count("page", 1);
  const std::vector<Index> pages = ids("page_table", {any_length}, -1, ceil_div(slots, page));
  if (std::ssize(pages) * page > 2 * max_id) {
    fail("input page_table has {} pages, expected at most {} tokens", pages.size(), max_id);
  }

  Positions positions;
  std::vector<Index> places;
  for (Index position = 0; position < std::ssize(pages) * page; ++position) {
    const Index slot = pages[position / page] * page + position % page;
    const Index place = slot >= 0 && slot < slots ? place_of(tensor, slot) : -1;
    if (place < 0) continue;
    positions.push_back(position);
    places.push_back(place);
  }
  Rows rows(positions, row[0] * row[1]);
  for (Index i = 0; i < rows.size(); ++i) {
    decode_floats(tensor.type, &tensor.bytes[places[i] * rows.width() * size_of(tensor.type)],
                  rows[i]);
  }
  return rows;
}

Weight Operands::weight(const std::string& name, DType type, const Shape& pattern) {
  return {this, {name, type, shape(name, type, pattern)}};
}

Weight Operands::nvfp4_weight(const Shape& pattern) {
  TensorSpec logical{"weight", DType::bf16, shape("weight", DType::u8, pattern)};
  logical.shape.back() *= 2;
  if (logical.columns() % nvfp4_block != 0) {
    fail("input weight has {} codes in a row, expected a multiple of {}", logical.columns(),
         nvfp4_block);
  }
  const auto [codes, blocks, globals] = nvfp4_tensors(logical);
  shape(blocks.name, blocks.type, blocks.shape);
  table(globals.name, globals.type, globals.shape.empty() ? Shape{1} : globals.shape);
  if (logical.shape.size() == 2 &&
      !(unchecked(codes.name).rows.empty() && unchecked(blocks.name).rows.empty()))
    fail("input weight or its scales are given in part, expected all of them");
  return {.source = this, .spec = logical, .nvfp4 = true};
}

Weight Operands::zeros(Index count) const { return {this, {zeros_name, DType::f32, {count}}}; }

void Operands::require_rows(const std::string& name, const Rows& ids) const {
  for (const float id : ids.values()) {
    if (place_of(case_.input(name), static_cast<Index>(id)) >= 0) continue;
    fail("input {} lacks row {}, expected every row that is used", name, id);
  }
}

void Operands::require_all_used() const {
  const auto refuse_unused = [&](std::string_view kind, const auto& given, const auto& used) {
    for (const auto& [name, ignored] : given) {
      if (used.contains(name)) continue;
      fail("{} {} is unknown, expected only {{{}}}", kind, printable(name), fmt::join(used, ", "));
    }
  };
  refuse_unused("input", case_.inputs, used_inputs_);
  refuse_unused("setting", case_.settings, used_settings_);
}

Matrix Operands::read(const TensorSpec& spec, Index first_row, Index rows) const {
  if (spec.name == zeros_name)
    return make_matrix(spec.type, std::vector<float>(spec.columns()), spec.columns());
  const Tensor& tensor = case_.input(spec.name);
  const Index row_bytes = spec.columns() * size_of(spec.type);
  const Index per_entry = tensor.rows.empty() ? spec.rows() : spec.rows() / spec.shape[0];
  const auto given = [&](Index row) -> const std::byte* {
    const Index place = place_of(tensor, row / per_entry);
    return place < 0 ? nullptr : &tensor.bytes[(place * per_entry + row % per_entry) * row_bytes];
  };
  if (first_row % per_entry + rows <= per_entry && given(first_row) != nullptr) {
    return {spec.type, rows, spec.columns(), given(first_row), {}};
  }
  const auto bytes = std::make_shared<std::vector<std::byte>>(rows * row_bytes);
  for (Index row = 0; row < rows; ++row) {
    const std::byte* source = given(first_row + row);
    if (source != nullptr) std::memcpy(&(*bytes)[row * row_bytes], source, row_bytes);
  }
  return {spec.type, rows, spec.columns(), bytes->data(), bytes};
}

}  // namespace step5::vectors
