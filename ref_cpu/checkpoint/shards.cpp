#include "ref_cpu/checkpoint/shards.hpp"

#include <algorithm>

#include "ref_cpu/base/error.hpp"
#include "ref_cpu/base/json.hpp"
#include "ref_cpu/base/whole_input.hpp"
#include "ref_cpu/checkpoint/single_experts.hpp"

namespace step5 {
namespace {

namespace fs = std::filesystem;

class UncheckedWeights : public WeightSource {
 public:
  explicit UncheckedWeights(std::shared_ptr<const WeightSource> inner) : inner_(std::move(inner)) {}

  bool contains(const std::string& name) const override { return inner_->contains(name); }
  void require(const TensorSpec& /*spec*/) const override {}
  Matrix read(const TensorSpec& spec, Index first_row, Index rows) const override {
    inner_->require(spec);
    return inner_->read(spec, first_row, rows);
  }
  void release_pages() const override { inner_->release_pages(); }

 private:
  std::shared_ptr<const WeightSource> inner_;
};

bool has_single_experts(const ShardIndex& index) {
  return std::ranges::any_of(index.shard_of, [](const auto& entry) {
    return entry.first.find(".moe.experts.0.") != std::string::npos;
  });
}

/// A broken link counts, so that opening it says what is wrong.
bool is_there(const Path& file) { return fs::exists(fs::symlink_status(file)); }

/// Explains a missing file, where a conversion is the reason.
void refuse_unfinished(const Path& folder, const std::string& file) {
  std::error_code told_on_opening;
  if (fs::exists(folder / file, told_on_opening) || !fs::exists(folder / journal_file_name)) return;
  throw InputError(
      "{}: is partly converted, expected a whole checkpoint; run `step5 convert` again",
      folder.string());
}

}  // namespace

void ShardIndex::add(const std::string& tensor, const std::string& shard) {
  const Path file = Path(shard).lexically_normal();
  if (file.is_absolute() || std::ranges::count(Path(shard), Path("..")) > 0 ||
      !file.has_filename() || file == "." || shard.find('\0') != shard.npos) {
    throw InputError("{}: weight_map.{} is \"{}\", expected a file inside the checkpoint's folder",
                     listing.string(), printable(tensor), printable(shard));
  }
  shard_of[tensor] = file.string();
}

bool ShardIndex::has_nvfp4() const {
  return std::ranges::any_of(shard_of, [](const auto& entry) {
    return entry.first.ends_with(".weight_scale") || entry.first.ends_with(".weight_scale_2");
  });
}

ShardIndex read_shard_index(const Path& folder) {
  ShardIndex index{folder / index_file_name, {}};
  if (is_there(index.listing)) {
    const Json json = parse_json_object(read_document(index.listing), index.listing.string());
    const JsonField map = JsonField(json, index.listing.string())["weight_map"];
    for (const auto& [name, ignored] : map.object().items()) index.add(name, map[name].string());
    return index;
  }
  index.listing = folder / single_shard_name;
  refuse_unfinished(folder, single_shard_name);
  if (!is_there(index.listing)) {
    throw InputError("{}: has no weights, expected {} or {}", folder.string(), index_file_name,
                     single_shard_name);
  }
  const SafetensorsFile only(index.listing);
  for (const auto& [name, tensor] : only.tensors()) index.add(name, single_shard_name);
  return index;
}

Config read_config(const Path& folder, const ShardIndex& index) {
  const Path file = folder / config_file_name;
  if (!is_there(file) && fs::is_directory(folder / "snapshots")) {
    throw InputError("{}: is a Hugging Face cache, expected one of the folders in its snapshots/",
                     folder.string());
  }
  Config config = parse_config(read_document(file), file.string());
  config.has_nvfp4 = index.has_nvfp4();
  const Path settings = folder / quant_config_file_name;
  if (config.has_nvfp4 && fs::exists(settings)) {
    parse_quant_config(read_document(settings), settings.string(), config);
  }
  return config;
}

ShardedWeights::ShardedWeights(Path folder, ShardIndex index)
    : folder_(std::move(folder)), index_(std::move(index)) {}

void ShardedWeights::require(const TensorSpec& spec) const {
  const std::string listing = index_.listing.string();
  if (!contains(spec.name)) {
    throw InputError("{}: tensor {} is missing, expected {}", listing, spec.name, spec.describe());
  }
  const auto file = shard(index_.shard_of.at(spec.name));
  const TensorSpec& found = file->at(spec.name).spec;
  if (found.type == DType::e4m3 && spec.type == DType::bf16 && spec.shape.size() == 3) {
    throw InputError("{}: tensor {}_scale_inv is missing, expected it beside the FP8 stack",
                     listing, spec.name);
  }
  if (!satisfies(found, spec)) {
    const bool lacks_scales = found.type == DType::u8 && spec.type == DType::bf16;
    throw InputError("{}: tensor {} is {}, expected {}{}", file->path().string(), spec.name,
                     found.describe(), spec.describe(),
                     lacks_scales ? " since the index lists no NVFP4 scales for it" : "");
  }
}

Matrix ShardedWeights::read(const TensorSpec& spec, Index first_row, Index rows) const {
  const auto file = shard(index_.shard_of.at(spec.name));
  Matrix matrix{spec.type, rows, spec.columns(), file->at(spec.name).data, file};
  matrix.data = matrix.row_bytes(first_row);
  return matrix;
}

std::shared_ptr<const SafetensorsFile> ShardedWeights::shard(const std::string& name) const {
  if (const std::shared_lock lock(mutex_); shards_.contains(name)) return shards_.at(name);
  const std::lock_guard lock(mutex_);
  if (const auto found = shards_.find(name); found != shards_.end()) return found->second;
  refuse_unfinished(folder_, name);
  return shards_[name] = std::make_shared<SafetensorsFile>(folder_ / name);
}

void ShardedWeights::release_pages() const {
  const std::lock_guard lock(mutex_);
  for (const auto& [name, file] : shards_) file->mapping().release_pages();
}

void ShardedWeights::unmap() const {
  const std::lock_guard lock(mutex_);
  shards_.clear();
}

bool satisfies(const TensorSpec& found, const TensorSpec& wanted) {
  const bool is_scalar = wanted.shape.empty() && found.elements() == 1;  // stored as [] or [1]
  return found.type == wanted.type && (found.shape == wanted.shape || is_scalar);
}

Model open_checkpoint(const Path& folder) {
  if (!fs::is_directory(folder)) {
    throw InputError("{}: is not a folder, expected a checkpoint folder or synth:FIXTURE[:SEED]",
                     folder.string());
  }
  refuse_unfinished(folder, config_file_name);
  read_config(folder, {});  // a bad config is the first thing to report
  const auto weights = std::make_shared<ShardedWeights>(folder, read_shard_index(folder));
  return {folder.string(), read_config(folder, weights->index()),
          has_single_experts(weights->index()) ? with_experts_stacked(weights) : weights};
}

Model open_partial_checkpoint(const Path& folder) {
  refuse_unfinished(folder, config_file_name);
  const auto weights = std::make_shared<ShardedWeights>(folder, read_shard_index(folder));
  return bind_unchecked(folder.string(), read_config(folder, weights->index()), weights);
}

Model bind_unchecked(std::string name, Config config,
                     std::shared_ptr<const ShardedWeights> weights) {
  const bool needs_stacking = has_single_experts(weights->index());
  const auto unchecked = std::make_shared<UncheckedWeights>(std::move(weights));
  return {std::move(name), std::move(config),
          needs_stacking ? with_experts_stacked(unchecked) : unchecked};
}

}  // namespace step5
