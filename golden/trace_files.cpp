#include "golden/trace_files.hpp"

#include "golden/recorder.hpp"
#include "golden/region_alias.hpp"
#include "ref_cpu/base/error.hpp"
#include "ref_cpu/base/limits.hpp"
#include "ref_cpu/checkpoint/parts.hpp"

namespace step5 {

std::vector<Index> read_integers(const SafetensorsFile& file, const StoredTensor& tensor) {
  if (tensor.spec.elements() > limits::count) {
    throw InputError("{}: tensor {} is {}, expected at most {} entries", file.path().string(),
                     printable(tensor.spec.name), tensor.spec.describe(), limits::count);
  }
  if (!is_float(tensor.spec.type)) return tensor.integers();
  throw InputError("{}: tensor {} is {}, expected an integer type", file.path().string(),
                   printable(tensor.spec.name), tensor.spec.describe());
}

std::string TraceTensor::origin() const {
  return fmt::format("{}: tensor {}", file->path().string(), printable(tensor->spec.name));
}

std::optional<std::vector<Index>> TraceTensor::positions(Index rows, Index total) const {
  const StoredTensor* list = file->find(tensor->spec.name + ".positions");
  const bool rows_are_regions = id && id->tap == Tap::summaries;
  if (list == nullptr && rows == total) return position_range(0, total);
  if (list == nullptr && !rows_are_regions) {
    list = file->find("positions");
    const bool listed = list != nullptr && list->spec.elements() == rows;
    if (!listed && rows == 1) return std::vector<Index>{total - 1};
  }
  if (list == nullptr || list->spec.elements() != rows) return std::nullopt;

  std::vector<Index> positions = read_integers(*file, *list);
  for (const Index position : positions) {
    if (position >= 0 && position < total) continue;
    throw InputError("{}: tensor {} holds {}, expected 0 to {}", file->path().string(),
                     printable(list->spec.name), position, total - 1);
  }
  return positions;
}

TraceFiles::TraceFiles(Path path, Index layers) : path_(std::move(path)) {
  const std::vector<Path> files = safetensors_in(path_);
  if (files.empty())
    throw InputError("{}: has no .safetensors file, expected a trace", path_.string());
  for (const Path& file : files) add_file(file, layers);
  if (has_tile()) {
    tokens_.clear();
  } else if (std::ranges::any_of(
                 tensors_, [](const auto& each) { return each.id && is_in_tower(each.id->tap); }) &&
             tokens_from_.empty()) {
    throw InputError("{}: tensor pixels is missing, expected the tower's tile", path_.string());
  } else if (tokens_from_.empty()) {
    throw InputError("{}: tensor tokens is missing, expected the input ids", path_.string());
  }
}

void TraceFiles::add_file(const Path& path, Index layers) {
  const SafetensorsFile& file = *files_.emplace_back(std::make_unique<SafetensorsFile>(path));
  const auto version = file.metadata().find("step5_trace");
  if (version != file.metadata().end() && version->second != std::to_string(trace_version)) {
    throw InputError("{}: has trace version {}, expected {}; a later step5 may have written it",
                     path.string(), printable(version->second), trace_version);
  }

  for (const auto& [name, tensor] : file.tensors()) {
    if (name == "tokens") {
      const std::vector<Index> tokens = read_integers(file, tensor);
      if (!tokens_from_.empty() && tokens != tokens_) {
        throw InputError("{}: tensor tokens differs from that of {}, expected one sequence",
                         path.string(), tokens_from_.string());
      }
      if (std::ranges::count_if(tensor.spec.shape, [](Index axis) { return axis > 1; }) > 1) {
        throw InputError("{}: tensor tokens is {}, expected one sequence", path.string(),
                         tensor.spec.describe());
      }
      tokens_ = tokens;
      tokens_from_ = path;
    } else if (name == pixels_name || name == image_rows_name) {
      add_image(image_from(file, tensor, name));
    } else if (name != "positions" && !name.ends_with(".positions")) {
      std::string tap = name;
      const bool plain = resolve_region_alias(tap);
      tensors_.push_back({&file, &tensor, parse_tap(tap, layers), plain});
    }
  }
}

void TraceFiles::add_image(ImageInput image) {
  if (image_ && !image_->agrees_with(image)) {
    throw InputError("{} differs from {}, expected one tile or one set of image rows", image.origin,
                     image_->origin);
  }
  image_ = std::move(image);
}

bool TraceFiles::has_stages() const {
  return std::ranges::any_of(tensors_, [](const auto& each) { return each.id && each.id->mtp(); });
}

Model part_for(const Model& model, const TraceFiles& files) {
  if (files.has_tile()) return tower_of(model, files.image()->side(), files.image()->origin);
  return files.has_stages() ? with_stages(model) : model;
}

void TraceFiles::release_pages() const {
  for (const auto& file : files_) file->mapping().release_pages();
}

}  // namespace step5
