#pragma once

#include <mutex>
#include <shared_mutex>

#include "ref_cpu/checkpoint/model.hpp"

namespace step5 {

constexpr const char* config_file_name = "config.json";
constexpr const char* index_file_name = "model.safetensors.index.json";
constexpr const char* single_shard_name = "model.safetensors";
/// ModelOpt writes its settings here as well as in config.json.
constexpr const char* quant_config_file_name = "hf_quant_config.json";
/// Exists while a conversion into the folder is unfinished.
constexpr const char* journal_file_name = "conversion.unfinished.json";

/// Which tensors a folder has, and where.
struct ShardIndex {
  Path listing;  ///< the file that says so
  std::map<std::string, std::string> shard_of;

  /// Adds a tensor. An InputError unless `shard` names a file inside the folder.
  void add(const std::string& tensor, const std::string& shard);
  bool has_nvfp4() const;
};

/// Reads the folder's index, or the header of its only shard.
ShardIndex read_shard_index(const Path& folder);

/// Reads config.json, and checks ModelOpt's own file if the index lists NVFP4 tensors.
Config read_config(const Path& folder, const ShardIndex& index);

/// Tensors in shards that are mapped on first use.
class ShardedWeights : public WeightSource {
 public:
  ShardedWeights(Path folder, ShardIndex index);

  bool contains(const std::string& name) const override { return index_.shard_of.contains(name); }
  void require(const TensorSpec& spec) const override;
  Matrix read(const TensorSpec& spec, Index first_row, Index rows) const override;

  const ShardIndex& index() const { return index_; }
  std::shared_ptr<const SafetensorsFile> shard(const std::string& name) const;
  void release_pages() const override;
  /// Lets go of the files, so that removing one frees its space.
  void unmap() const;

 private:
  Path folder_;
  ShardIndex index_;
  /// Many threads read at once, and one that sleeps on a lock wakes too late for a decode step.
  mutable std::shared_mutex mutex_;
  mutable std::map<std::string, std::shared_ptr<const SafetensorsFile>> shards_;
};

/// Whether a stored tensor can stand for the one that the model asks for.
bool satisfies(const TensorSpec& found, const TensorSpec& wanted);

/// Opens a checkpoint folder through mmap. The index decides where each tensor is; tensors and
/// shards that the text model does not use are left alone.
Model open_checkpoint(const Path& folder);

/// The same, but a shard need not be there, and a tensor is checked only when it is read.
Model open_partial_checkpoint(const Path& folder);

/// Binds by the index alone, for a folder in which shards may be missing.
Model bind_unchecked(std::string name, Config config,
                     std::shared_ptr<const ShardedWeights> weights);

}  // namespace step5
