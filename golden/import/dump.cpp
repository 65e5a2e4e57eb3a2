#include "golden/import/dump.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "golden/import/npy.hpp"
#include "golden/token_file.hpp"
#include "ref_cpu/base/error.hpp"
#include "ref_cpu/base/spelling.hpp"
#include "ref_cpu/model/positions.hpp"

namespace step5::dumps {
namespace {

namespace fs = std::filesystem;

bool is_safetensors(const Path& file) { return file.extension() == ".safetensors"; }

/// A rule that gives a type and no tensor reads any other file as raw bytes.
bool holds_tensors(const Source& source, const Path& file) {
  return is_safetensors(file) || (is_torch_file(file) && !source.type);
}

Array array_of(const StoredTensor& stored) {
  stored.spec.require_readable("tensor " + printable(stored.spec.name));
  return {stored.spec, {stored.data, stored.data + stored.spec.bytes()}};
}

Array read_plain_file(const Source& source, const Item& item) {
  const MappedFile file(item.file);
  if (item.file.extension() == ".npy" || is_npy(file.bytes())) {
    return array_of(NpyArray(file.bytes(), item.describe(), source.type).tensor());
  }
  if (!source.type) {
    throw InputError("{} has no dtype, expected one since {} is neither .safetensors nor .npy",
                     source.origin, item.describe());
  }
  const Index bytes = std::ssize(file.bytes()) - source.offset;
  if (bytes < 0 || bytes % size_of(*source.type) != 0) {
    throw InputError("{}: has {} bytes, expected a header of {} and then whole {} values",
                     item.describe(), file.bytes().size(), source.offset, name_of(*source.type));
  }
  return array_of(
      {{"", *source.type, {bytes / size_of(*source.type)}}, file.bytes().data() + source.offset});
}

/// BF16 and FP8 often travel as integers of their size.
void reinterpret(const Source& source, const Item& item, TensorSpec& spec) {
  if (!source.type || spec.type == *source.type) return;
  if (is_float(spec.type) || size_of(spec.type) != size_of(*source.type)) {
    throw InputError("{}: is {}, expected {} or integers of that size, as {} says", item.describe(),
                     spec.describe(), name_of(*source.type), source.origin);
  }
  spec.type = *source.type;
}

void reshape(const Source& source, const Item& item, TensorSpec& spec) {
  if (!source.shape) return;
  Shape shape = *source.shape;
  Index rest = spec.elements();
  bool divides = true;
  for (const Index axis : shape) {
    divides = divides && rest % axis == 0;
    rest /= std::abs(axis);
  }
  if (!divides || (rest != 1 && std::ranges::count(shape, -1) == 0)) {
    throw InputError("{}: is {}, expected it to fill [{}], as {} says", item.describe(),
                     spec.describe(), fmt::join(shape, ", "), source.origin);
  }
  std::ranges::replace(shape, -1, rest);
  spec.shape = shape;
}

void reorder_axes(const Source& source, const Item& item, Array& array) {
  if (!source.exchanges_axes && source.axis_order.empty()) return;
  const Shape before = array.spec.shape;
  std::vector<Index> order = source.axis_order;
  if (source.exchanges_axes) {
    order = position_range(0, std::max<Index>(std::ssize(before), 2));
    std::swap(order[0], order[1]);
  }
  if (order.size() != before.size()) {
    throw InputError("{}: is {}, expected {} axes to transpose; {} may need a shape",
                     item.describe(), array.spec.describe(), order.size(), source.origin);
  }
  array.bytes = transposed(array.bytes.data(), size_of(array.spec.type), before, order);
  for (std::size_t axis = 0; axis < order.size(); ++axis)
    array.spec.shape[axis] = before[order[axis]];
}

}  // namespace

std::string Item::describe() const {
  return printable(tensor.empty() ? file.string() : file.string() + ": tensor " + tensor);
}

Dump::Dump(const Path& path) : path_(path) {
  if (fs::is_regular_file(path)) {
    files_[path.filename()] = path;
    return;
  }
  std::error_code error;
  fs::recursive_directory_iterator entry(path,
                                         fs::directory_options::follow_directory_symlink |
                                             fs::directory_options::skip_permission_denied,
                                         error);
  for (; !error && entry != fs::end(entry); entry.increment(error)) {
    if (entry->path().filename().string().starts_with('.')) {
      entry.disable_recursion_pending();
    } else if (entry->is_regular_file()) {
      files_[entry->path().lexically_relative(path)] = entry->path();
    }
  }
  if (error)
    throw InputError("{}: {}, expected a dump's folder or file", path.string(), error.message());
}

std::vector<std::string> Dump::tensors_in(const Path& file) {
  const auto names_of = [](const auto& tensors) {
    std::vector<std::string> names;
    names.reserve(tensors.size());
    for (const auto& [name, ignored] : tensors) names.push_back(name);
    return names;
  };
  if (is_torch_file(file))
    return names_of(torch_files_.try_emplace(file, file).first->second.tensors());
  if (!opened_.contains(file)) opened_.emplace(file, std::make_unique<SafetensorsFile>(file));
  return names_of(opened_.at(file)->tensors());
}

Array Dump::read_tensor(const Path& file, const std::string& tensor) {
  if (is_torch_file(file)) {
    const TorchFile::View& view = torch_files_.at(file).tensors().at(tensor);
    return {view.spec, torch_files_.at(file).read(view)};
  }
  Array array = array_of(opened_.at(file)->at(tensor));
  opened_.at(file)->mapping().release_pages();
  return array;
}

std::vector<std::pair<Item, Numbers>> Dump::matches(const Source& source) {
  std::vector<std::pair<Item, Numbers>> found;
  for (const auto& [name, file] : files_) {
    const std::optional<Numbers> numbers = source.file ? source.file->match(name) : Numbers();
    if (!numbers || (!source.file && !is_safetensors(file))) continue;
    if (!source.tensor) {
      found.push_back({{file}, *numbers});
      continue;
    }
    for (const std::string& tensor : tensors_in(file)) {
      if (const auto all = source.tensor->match(tensor, *numbers))
        found.push_back({{file, tensor}, *all});
    }
  }
  return found;
}

std::map<Index, Steps> Dump::find(const Source& source) {
  std::map<std::array<Index, 3>, Item> items;
  Index ranks = 0;
  for (const auto& [item, numbers] : matches(source)) {
    const std::array key{numbers[layer_number].value_or(0), numbers[step_number].value_or(0),
                         numbers[rank_number].value_or(0)};
    if (const auto [earlier, is_new] = items.emplace(key, item); !is_new) {
      throw InputError(
          "{} matches both {} and {}, expected {{layer}}, {{step}} or {{rank}} to tell them apart",
          source.origin, earlier->second.describe(), item.describe());
    }
    ranks = std::max(ranks, key[rank_number] + 1);
  }
  std::map<Index, Steps> layers;
  for (const auto& [key, item] : items) {
    Ranks& pass = layers[key[layer_number]][key[step_number]];
    for (Index rank = 0; pass.empty() && rank < ranks; ++rank) {
      if (items.contains({key[layer_number], key[step_number], rank})) continue;
      throw InputError("{}: has no counterpart for rank {}, expected ranks 0 to {}",
                       item.describe(), rank, ranks - 1);
    }
    pass.push_back(item);
  }
  return layers;
}

std::string Dump::nearest(const Source& source) {
  std::vector<std::string> names;
  if (source.tensor) {
    for (const auto& [item, numbers] : matches({.file = source.file})) {
      std::ranges::copy(tensors_in(item.file), std::back_inserter(names));
    }
    if (!names.empty())
      return "tensor " + printable(nearest_spelling(source.tensor->text(), names));
  }
  for (const auto& [name, file] : files_) names.push_back(name);
  if (names.empty()) return "none";
  return "file " +
         printable(nearest_spelling(source.file ? source.file->text() : ".safetensors", names));
}

Array Dump::read(const Source& source, const Item& item) {
  Array array;
  if (source.tensor) {
    array = read_tensor(item.file, item.tensor);
  } else if (holds_tensors(source, item.file)) {
    const std::vector<std::string> names = tensors_in(item.file);
    if (names.size() != 1) {
      throw InputError("{} has no tensor, expected one since {} holds {}", source.origin,
                       item.describe(), names.size());
    }
    array = read_tensor(item.file, names.front());
  } else {
    array = read_plain_file(source, item);
  }
  used_[item.file].insert(array.spec.name);
  reinterpret(source, item, array.spec);
  reshape(source, item, array.spec);
  reorder_axes(source, item, array);
  return array;
}

std::vector<Index> Dump::read_ids(const Source& source, const Item& item) {
  if (!source.tensor && !source.type && !holds_tensors(source, item.file)) {
    used_[item.file];
    return read_prompt_file(item.file);
  }
  const Array array = read(source, item);
  if (std::ranges::count_if(array.spec.shape, [](Index axis) { return axis > 1; }) > 1) {
    throw InputError("{}: is {}, expected one sequence", item.describe(), array.spec.describe());
  }
  return ids_of(array, item);
}

std::vector<std::string> Dump::unused(const std::vector<Path>& except) {
  std::vector<std::string> names;
  for (const auto& [name, file] : files_) {
    if (!used_.contains(file)) {
      std::error_code absent;
      const auto is_this = [&, &candidate = file](const Path& other) {
        return fs::equivalent(candidate, other, absent);
      };
      if (std::ranges::none_of(except, is_this)) names.push_back(name);
    } else if (opened_.contains(file) || torch_files_.contains(file)) {
      for (const std::string& tensor : tensors_in(file)) {
        if (!used_.at(file).contains(tensor)) names.push_back(Item{name, tensor}.describe());
      }
    }
  }
  return names;
}

void Dump::require_unused(const Path& file) const {
  for (const auto& [input, ignored] : used_) refuse_to_overwrite(file, input);
}

std::vector<Index> ids_of(const Array& array, const Item& item) {
  const StoredTensor stored{array.spec, array.bytes.data()};
  if (!is_float(array.spec.type)) return stored.integers();
  std::vector<Index> ids;
  for (const float value : stored.floats()) {
    // Past 2^24 a float may already have lost the id.
    if (value != std::floor(value) || std::abs(value) > 0x1p24F) {
      throw InputError("{}: holds {}, expected ids", item.describe(), value);
    }
    ids.push_back(static_cast<Index>(value));
  }
  return ids;
}

}  // namespace step5::dumps
