// The checkpoint that a conversion reads: a folder, or a synthetic model with a shard to a layer.
#pragma once

#include "ref_cpu/checkpoint/shards.hpp"

namespace step5::converter {

/// The small files that describe a source. Converting in place replaces them, so the journal keeps
/// this copy.
struct Listing {
  std::string config;    ///< the text of config.json
  std::string metadata;  ///< the index's metadata, as JSON
  ShardIndex index;
};

Listing read_listing(const Path& folder);

class Source {
 public:
  /// `name` is a folder or synth:FIXTURE[:SEED]. No shard is opened until it is needed.
  static Source open(const std::string& name);
  /// A folder that may have lost some of its files to a conversion in place.
  static Source open(const Path& folder, Listing listing);

  /// Empty for a synthetic model.
  const Path& folder() const { return folder_; }
  const Listing& listing() const { return listing_; }
  const Model& model() const { return model_; }
  const std::string& shard_of(const std::string& tensor) const;
  std::set<std::string> shards() const;
  bool has(const std::string& shard) const;
  /// The file or the model that a tensor is in.
  std::string origin_of(const std::string& tensor) const;

  /// An InputError unless the index lists the whole model, and these shards hold their part of it.
  void validate(const std::set<std::string>& shards) const;
  /// Leaves out copies of tensors that the index places in another shard.
  std::vector<TensorSpec> tensors_in(const std::string& shard) const;
  Matrix read(const std::string& shard, const TensorSpec& spec, Index first_row, Index rows) const;

  /// A checksum of the config and the index.
  std::string identity() const;
  /// A checksum of each tensor's first and last row. It tells apart models of the same shape.
  std::string sample(const std::string& shard) const;

  void release_pages() const;
  void unmap() const;

 private:
  Source(Path folder, Listing listing, std::shared_ptr<const ShardedWeights> stored, Model model);

  Path folder_;
  Listing listing_;
  std::shared_ptr<const ShardedWeights> stored_;  // null for a synthetic model
  Model model_;
};

}  // namespace step5::converter
