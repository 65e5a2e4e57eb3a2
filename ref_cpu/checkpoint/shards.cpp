#include "ref_cpu/checkpoint/shards.hpp"

#include <algorithm>
#include <mutex>

#include "ref_cpu/base/error.hpp"
#include "ref_cpu/base/json.hpp"

namespace step5 {
namespace {

namespace fs = std::filesystem;

class ShardedWeights : public WeightSource {
 public:
  explicit ShardedWeights(const Path& folder) : folder_(folder) {
    if (fs::exists(folder / index_file_name)) {
      read_index();
    } else if (fs::exists(folder / single_shard_name)) {
      listing_ = folder / single_shard_name;
      for (const auto& [name, tensor] : shard(single_shard_name)->tensors()) {
        shard_of_[name] = single_shard_name;
      }
    } else {
      throw InputError("{}: has no weights, expected {} or {}", folder.string(), index_file_name,
                       single_shard_name);
    }
  }

  bool contains(const std::string& name) const override { return shard_of_.contains(name); }

  void require(const TensorSpec& spec) const override {
    if (!contains(spec.name)) {
      throw InputError("{}: tensor {} is missing, expected {}", listing_.string(), spec.name,
                       spec.describe());
    }
    const auto file = shard(shard_of_.at(spec.name));
    const TensorSpec& found = file->at(spec.name).spec;
    if (found.type == DType::e4m3 && spec.type == DType::bf16 && spec.shape.size() == 3) {
      throw InputError("{}: tensor {}_scale_inv is missing, expected it beside the FP8 stack",
                       listing_.string(), spec.name);
    }
    if (found.type != spec.type || found.shape != spec.shape) {
      throw InputError("{}: tensor {} is {}, expected {}", file->path().string(), spec.name,
                       found.describe(), spec.describe());
    }
  }

  Matrix read(const TensorSpec& spec, Index first_row, Index rows) const override {
    const auto file = shard(shard_of_.at(spec.name));
    Matrix matrix{spec.type, rows, spec.columns(), file->at(spec.name).data, file};
    matrix.data = matrix.row_bytes(first_row);
    return matrix;
  }

 private:
  void read_index() {
    listing_ = folder_ / index_file_name;
    const Json index = parse_json_object(read_file(listing_), listing_.string());
    const JsonField map = JsonField(index, listing_.string())["weight_map"];
    for (const auto& [name, ignored] : map.object().items()) {
      const Path file = map[name].string();
      if (file.is_absolute() || std::ranges::count(file, Path("..")) > 0) {
        map[name].fail("a file inside the checkpoint's folder");
      }
      shard_of_[name] = file.string();
    }
  }

  /// Maps a shard on first use.
  std::shared_ptr<const SafetensorsFile> shard(const std::string& name) const {
    const std::lock_guard lock(mutex_);
    auto& file = shards_[name];
    if (!file) file = std::make_shared<SafetensorsFile>(folder_ / name);
    return file;
  }

  Path folder_;
  Path listing_;  // the file that says which tensors exist
  std::map<std::string, std::string> shard_of_;
  mutable std::mutex mutex_;
  mutable std::map<std::string, std::shared_ptr<const SafetensorsFile>> shards_;
};

}  // namespace

Model open_checkpoint(const Path& folder) {
  if (!fs::is_directory(folder)) {
    throw InputError("{}: is not a folder, expected a checkpoint folder or synth:FIXTURE[:SEED]",
                     folder.string());
  }
  const Path config_file = folder / config_file_name;
  Config config = parse_config(read_file(config_file), config_file.string());
  return {folder.string(), std::move(config), std::make_shared<ShardedWeights>(folder)};
}

}  // namespace step5
