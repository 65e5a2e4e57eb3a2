#include "ref_cpu/checkpoint/overlay.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <charconv>

#include "ref_cpu/base/json.hpp"
#include "ref_cpu/base/spelling.hpp"
#include "ref_cpu/base/whole_input.hpp"
#include "ref_cpu/checkpoint/gguf.hpp"
#include "ref_cpu/checkpoint/shards.hpp"
#include "ref_cpu/formats/numbers.hpp"

namespace step5 {
namespace {

constexpr std::string_view scales_suffix = "_scale_inv";
constexpr std::string_view experts_infix = ".moe.experts.";

/// Has no tensor and asks for none, so that binding to it lists a model's plain tensors.
struct NoWeights : WeightSource {
  bool contains(const std::string& /*name*/) const override { return false; }
  void require(const TensorSpec& /*spec*/) const override {}
  Matrix read(const TensorSpec& spec, Index /*first_row*/, Index /*rows*/) const override {
    throw MissingWeight("tensor {} is missing", spec.name);
  }
};

/// Every name that an overlay may hold, but for single experts.
std::map<std::string, Shape> overlay_shapes(const Config& config) {
  std::map<std::string, Shape> shapes;
  const Model bare("", config, std::make_shared<NoWeights>());
  for (const auto& [name, type, shape] : bare.tensors) {
    shapes[name] = shape;
    if (shape.size() != 3) continue;
    shapes[name + std::string(scales_suffix)] = {shape[0], ceil_div(shape[1], fp8_block),
                                                 ceil_div(shape[2], fp8_block)};
  }
  return shapes;
}

/// The inverse of expert_tensor_name(). Any other name comes back as it is.
std::pair<std::string, std::optional<Index>> split_expert(const std::string& name) {
  const std::size_t at = name.find(experts_infix);
  if (at == name.npos) return {name, {}};
  Index expert = 0;
  const char* end = name.data() + name.size();
  const auto [rest, error] = std::from_chars(name.data() + at + experts_infix.size(), end, expert);
  if (error != std::errc()) return {name, {}};
  return {name.substr(0, at) + ".moe" + std::string(rest, end), expert};
}

/// The matrix that a tensor of scales belongs to. Any other name comes back as it is.
std::string scaled_tensor(const std::string& name) {
  constexpr std::string_view weight = ".weight";
  const std::size_t at = name.find(".weight_scale");
  return at == name.npos ? name : name.substr(0, at + weight.size());
}

/// An overlay is dequantised, so it does not matter how the checkpoint was quantised. Only FP8
/// changes the arithmetic.
std::string without_foreign_quantization(const Path& config) {
  Json json = parse_json_object(read_document(config), config.string());
  for (Json* holder : {&json, json.contains("text_config") ? &json["text_config"] : &json}) {
    const auto settings = holder->find("quantization_config");
    if (settings != holder->end() && settings->is_object() &&
        settings->value("quant_method", Json("fp8")) != "fp8")
      holder->erase(settings);
  }
  return json.dump();
}

Matrix rows_of(Matrix matrix, Index first, Index rows) {
  matrix.data = matrix.row_bytes(first);
  matrix.rows = rows;
  return matrix;
}

}  // namespace

std::string expert_tensor_name(const std::string& stack, Index expert) {
  constexpr std::string_view moe = ".moe.";
  const std::size_t at = stack.find(moe);
  return fmt::format("{}{}{}.{}", stack.substr(0, at), experts_infix, expert,
                     stack.substr(at + moe.size()));
}

Overlay::Overlay(Path files, const Config& config, std::optional<Model> base)
    : path_(std::move(files)), config_(config), base_(std::move(base)) {
  for (Index layer = 0; base_ && layer < std::ssize(base_->layers); ++layer) {
    const auto& [gate, up, down] = base_->layers[layer].experts;
    for (const ExpertStack& stack : {gate, up, down}) base_stacks_[stack.values.spec.name] = stack;
  }
  if (path_.empty()) return;

  const std::map<std::string, Shape> shapes = overlay_shapes(config);
  const std::vector<Path> ggufs = gguf_files_in(path_);
  for (const Path& file : ggufs) add_gguf(file, shapes);
  for (const Path& file : safetensors_in(path_)) {
    if (std::ranges::count(ggufs, file) == 0) add_file(file, shapes);
  }
  for (const auto& [name, shape] : shapes) {
    if (shape.size() == 3 && name.ends_with(".weight")) check_scales(name);
  }

  std::string hint;
  if (!unknown_.empty()) {
    std::vector<std::string> names;
    names.reserve(shapes.size());
    for (const auto& [name, shape] : shapes) names.push_back(name);
    hint = fmt::format(
        "{}{} is no tensor of this model; the nearest name is {}", printable(unknown_.front()),
        unknown_.size() > 1 ? fmt::format(" (and {} more)", unknown_.size() - 1) : "",
        nearest_spelling(unknown_.front(), names));
    warnings_.push_back(fmt::format("{}: {}", path_.string(), hint));
  }
  if (pieces_.empty()) {
    throw InputError("{}: has no weights, expected safetensors under the checkpoint's names{}{}",
                     path_.string(), hint.empty() ? "" : ": ", hint);
  }
}

void Overlay::release_pages() const {
  if (base_) base_->source->release_pages();
  for (const auto& file : files_) file->release_pages();
}

void Overlay::add_file(const Path& path, const std::map<std::string, Shape>& shapes) {
  const auto file = std::make_shared<const SafetensorsFile>(path);
  files_.emplace_back(file, &file->mapping());
  for (const auto& [stored_name, tensor] : file->tensors()) {
    const std::string origin = fmt::format("{}: tensor {}", path.string(), printable(stored_name));
    const auto [name, expert] = split_expert(stored_name);
    const auto known = shapes.find(name);
    if (known == shapes.end() && shapes.contains(scaled_tensor(name))) {
      throw InputError("{} holds scales, expected dequantised weights", origin);
    }
    if (known == shapes.end() || (expert && known->second.size() != 3)) {
      unknown_.push_back(stored_name);
      continue;
    }
    if (expert && (*expert < 0 || *expert >= config_.experts)) {
      throw InputError("{} is of no expert, expected 0 to {}", origin, config_.experts - 1);
    }

    const TensorSpec& spec = tensor.spec;
    const Shape shape(known->second.begin() + (expert ? 1 : 0), known->second.end());
    if (spec.shape != shape || !is_float(spec.type)) {
      throw InputError("{} is {}, expected a float type and the shape [{}]", origin,
                       spec.describe(), fmt::join(shape, ", "));
    }
    const Matrix whole{spec.type, spec.rows(), spec.columns(), tensor.data, file};
    const Index parts = shape.size() == 3 ? shape[0] : 1;
    for (Index i = 0; i < parts; ++i) {
      add_piece(name, expert.value_or(i),
                {rows_of(whole, i * whole.rows / parts, whole.rows / parts), origin});
    }
  }
}

void Overlay::add_gguf(const Path& path, const std::map<std::string, Shape>& shapes) {
  const auto file = std::make_shared<const GgufFile>(path);
  files_.emplace_back(file, &file->mapping());
  std::map<std::string, std::string> names;
  for (const auto& [name, shape] : shapes) {
    if (const auto theirs = gguf_name(name)) names[*theirs] = name;
  }
  for (const auto& [stored_name, entry] : file->tensors()) {
    const GgufTensor& tensor = entry;
    if (!names.contains(stored_name)) {
      unknown_.push_back(stored_name);
      continue;
    }
    const std::string& name = names.at(stored_name);
    const std::string origin = fmt::format("{}: tensor {}", path.string(), stored_name);
    const TensorSpec spec{name, DType::f32, shapes.at(name)};
    if (tensor.shape != spec.shape) {
      throw InputError("{} has the shape [{}], expected [{}]", origin,
                       fmt::join(tensor.shape, ", "), fmt::join(spec.shape, ", "));
    }
    const Index parts = spec.shape.size() == 3 ? spec.shape[0] : 1;
    const Index rows_each = spec.rows() / parts;
    for (Index i = 0; i < parts; ++i) {
      const auto decode = [=, stored = &tensor](Index first_row, Index rows) {
        Matrix matrix = stored->read(i * rows_each + first_row, rows);
        if (!matrix.owner) matrix.owner = file;
        if (!is_norm_weight(name)) return matrix;
        std::vector<float> values = matrix.floats();
        for (float& value : values) value -= 1;
        return make_matrix(DType::f32, values, matrix.columns);
      };
      add_piece(name, i,
                {{DType::f32, rows_each, spec.columns()}, origin, tensor.type->name, decode});
    }
  }
}

std::string_view Overlay::gguf_type(const std::string& name) const {
  return supplies(name) ? pieces_.at(name).begin()->second.gguf_type : "";
}

void Overlay::add_piece(const std::string& name, Index expert, Piece piece) {
  const auto [entry, is_new] = pieces_[name].try_emplace(expert, piece);
  if (is_new) return;
  throw InputError("{} repeats {}, expected each weight once", piece.origin, entry->second.origin);
}

/// A stack stays FP8 only if every expert of it is FP8 with scales.
void Overlay::check_scales(const std::string& stack) const {
  const std::string scales = stack + std::string(scales_suffix);
  for (Index expert = 0; expert < config_.experts; ++expert) {
    const bool has_scales = supplies(scales, expert);
    if (!supplies(stack, expert)) {
      if (has_scales) {
        throw InputError("{} has no FP8 weights beside it, expected {}",
                         pieces_.at(scales).at(expert).origin, expert_tensor_name(stack, expert));
      }
      if (supplies(scales) && base_ && !base_stacks_.at(stack).is_fp8()) {
        throw InputError("{}: {} is FP8 for some experts only, expected them dequantised",
                         path_.string(), stack);
      }
      continue;
    }
    const Piece& piece = pieces_.at(stack).at(expert);
    if ((piece.matrix.type == DType::e4m3) != has_scales || has_scales != supplies(scales)) {
      throw InputError("{} is {}, expected every expert dequantised, or in F8_E4M3 with weight{}",
                       piece.origin, name_of(piece.matrix.type), scales_suffix);
    }
  }
}

bool Overlay::supplies(const std::string& stack, Index expert) const {
  return supplies(stack) && pieces_.at(stack).contains(expert);
}

bool Overlay::supplies_every_expert(const std::string& stack) const {
  return supplies(stack) && std::ssize(pieces_.at(stack)) == config_.experts;
}

bool Overlay::replaces_fp8(const std::string& stack) const {
  if (!supplies(stack) || supplies(stack + std::string(scales_suffix))) return false;
  if (base_) return base_stacks_.at(stack).is_fp8();
  return declares_fp8(config_, stack);
}

bool Overlay::contains(const std::string& name) const {
  if (supplies(scaled_tensor(name))) return supplies(name);
  return base_ && base_->source->contains(name);
}

void Overlay::require(const TensorSpec& spec) const {
  if (base_ && !supplies(spec.name)) base_->source->require(spec);
}

Matrix Overlay::read(const TensorSpec& spec, Index first_row, Index rows) const {
  if (base_ && !supplies(spec.name)) return base_->source->read(spec, first_row, rows);
  const Index each = spec.shape.size() == 3 ? spec.shape[1] : spec.rows();
  if (first_row % each + rows <= each) {
    return read_piece(spec, first_row / each, each, first_row % each, rows);
  }
  std::vector<float> values;
  for (Index row = first_row, count = 0; row < first_row + rows; row += count) {
    count = std::min(each - row % each, first_row + rows - row);
    std::ranges::copy(read(spec, row, count).floats(), std::back_inserter(values));
  }
  return make_matrix(spec.type == DType::e4m3 ? spec.type : DType::f32, values, spec.columns());
}

Matrix Overlay::read_piece(const TensorSpec& spec, Index expert, Index rows_each, Index first_row,
                           Index rows) const {
  if (supplies(spec.name, expert)) {
    const Piece& piece = pieces_.at(spec.name).at(expert);
    require_finite(piece);
    return piece.decode ? piece.decode(first_row, rows) : rows_of(piece.matrix, first_row, rows);
  }
  if (!base_) {
    throw MissingWeight("{}: tensor {} is missing, expected it there or in the model",
                        path_.string(),
                        spec.shape.size() == 3 ? expert_tensor_name(spec.name, expert) : spec.name);
  }
  if (spec.type == DType::bf16)
    return rows_of(base_stacks_.at(spec.name).dequantized(expert), first_row, rows);
  return base_->source->read(spec, expert * rows_each + first_row, rows);
}

void Overlay::require_finite(const Piece& piece) const {
  if (const std::shared_lock lock(mutex_); finite_.contains(&piece)) return;
  for (Index row = 0; row < piece.matrix.rows; ++row) {
    Index bad = 0;
    const std::vector<float> values =
        piece.decode ? piece.decode(row, 1).floats() : piece.matrix.row(row);
    for (const float value : values) bad += is_finite(value) ? 0 : 1;
    if (bad == 0) continue;
    throw InputError("{} has a NaN or an infinity in row {}, expected finite weights", piece.origin,
                     row);
  }
  const std::lock_guard lock(mutex_);
  finite_.insert(&piece);
}

Model with_overlay(const Model& model, const Path& files) {
  const Overlay* under = overlay_of(model);
  const bool is_bare = under != nullptr && under->base() == nullptr && under->path().empty();
  return {model.name, model.config,
          std::make_shared<Overlay>(files, model.config,
                                    is_bare ? std::nullopt : std::optional(model))};
}

bool is_bare_config(const Path& path) {
  if (!std::filesystem::is_directory(path)) return std::filesystem::exists(path);
  return std::filesystem::exists(path / config_file_name) && safetensors_in(path).empty();
}

Model overlay_on_config(const Path& config, const Path& files) {
  const Path file = std::filesystem::is_directory(config) ? config / config_file_name : config;
  const Config parsed = parse_config(without_foreign_quantization(file), file.string());
  return {config.string(), parsed, std::make_shared<Overlay>(files, parsed, std::nullopt)};
}

std::string_view weight_format(const Model& model, const ExpertStack& stack) {
  const std::string& name = stack.values.spec.name;
  const Overlay* overlay = overlay_of(model);
  if (overlay != nullptr && !overlay->gguf_type(name).empty()) return overlay->gguf_type(name);
  if (stack.is_fp8() ||
      (overlay != nullptr && stack.values.spec.shape.size() == 3 && overlay->replaces_fp8(name)))
    return "FP8";
  const bool replaces_nvfp4 = overlay != nullptr && overlay->base() != nullptr &&
                              overlay->base()->source->contains(name + "_scale_2");
  return stack.is_nvfp4() || replaces_nvfp4 ? "NVFP4" : name_of(stack.values.spec.type);
}

const Overlay* overlay_of(const Model& model) {
  return dynamic_cast<const Overlay*>(model.source.get());
}

}  // namespace step5
