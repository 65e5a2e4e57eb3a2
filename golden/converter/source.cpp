#include "golden/converter/source.hpp"

#include <fmt/format.h>

#include "fixtures/fixtures.hpp"
#include "golden/converter/checksum.hpp"
#include "ref_cpu/base/error.hpp"
#include "ref_cpu/base/json.hpp"
#include "ref_cpu/base/json_size.hpp"
#include "ref_cpu/base/whole_input.hpp"

namespace step5::converter {
namespace {

/// The embedding, then each layer, then the final norm with the output matrix.
ShardIndex index_by_layer(const Model& model) {
  ShardIndex index{model.name, {}};
  Index shard = 0;
  for (const TensorSpec& spec : model.tensors) {
    if (spec.name.ends_with("input_layernorm.weight") || spec.name == model.final_norm.spec.name) {
      ++shard;
    }
    index.add(spec.name, fmt::format("{:05}", shard));
  }
  return index;
}

std::string index_metadata(const Path& folder) {
  const Path path = folder / index_file_name;
  if (!std::filesystem::exists(path)) return "{}";
  const Json metadata =
      parse_json_object(read_document(path), path.string()).value("metadata", Json());
  std::string text = metadata.is_object() ? metadata.dump() : "{}";
  require_few_keys(text, path.string() + ": metadata");
  return text;
}

}  // namespace

Listing read_listing(const Path& folder) {
  return {read_document(folder / config_file_name), index_metadata(folder),
          read_shard_index(folder)};
}

Source::Source(Path folder, Listing listing, std::shared_ptr<const ShardedWeights> stored,
               Model model)
    : folder_(std::move(folder)),
      listing_(std::move(listing)),
      stored_(std::move(stored)),
      model_(std::move(model)) {}

Source Source::open(const std::string& name) {
  if (!name.starts_with("synth:") && std::filesystem::is_directory(name)) {
    return open(name, read_listing(name));
  }
  const Model model = open_model(name);
  const Json metadata{{"synthetic_seed", seed_of(model)}};
  return {{}, {synthetic_config(model), metadata.dump(), index_by_layer(model)}, nullptr, model};
}

Source Source::open(const Path& folder, Listing listing) {
  Config config = parse_config(listing.config, (folder / config_file_name).string());
  for (const auto& [tensor, shard] : listing.index.shard_of) {
    if (tensor.find(".moe.experts.0.") == tensor.npos) continue;
    throw InputError(
        "{}: holds each expert on its own, as in {}, expected stacks of experts to convert",
        folder.string(), printable(tensor));
  }
  config.has_nvfp4 = listing.index.has_nvfp4();
  const auto stored = std::make_shared<ShardedWeights>(folder, listing.index);
  return {folder, std::move(listing), stored, bind_unchecked(folder.string(), config, stored)};
}

const std::string& Source::shard_of(const std::string& tensor) const {
  return listing_.index.shard_of.at(tensor);
}

std::set<std::string> Source::shards() const {
  std::set<std::string> names;
  for (const auto& [tensor, shard] : listing_.index.shard_of) names.insert(shard);
  return names;
}

bool Source::has(const std::string& shard) const {
  std::error_code no_such_name;
  return !stored_ || std::filesystem::exists(folder_ / shard, no_such_name);
}

std::string Source::origin_of(const std::string& tensor) const {
  return stored_ ? (folder_ / shard_of(tensor)).string() : model_.name;
}

void Source::validate(const std::set<std::string>& shards) const {
  if (!stored_) return;
  for (const TensorSpec& spec : model_.tensors) {
    if (!stored_->contains(spec.name) || shards.contains(shard_of(spec.name))) {
      stored_->require(spec);
    }
  }
  for (const auto& [tensor, shard] : listing_.index.shard_of) {
    if (shards.contains(shard)) stored_->shard(shard)->at(tensor);
  }
}

std::vector<TensorSpec> Source::tensors_in(const std::string& shard) const {
  std::vector<TensorSpec> specs;
  if (!stored_) {
    for (const TensorSpec& spec : model_.tensors) {
      if (shard_of(spec.name) == shard) specs.push_back(spec);
    }
    return specs;
  }
  for (const auto& [name, tensor] : stored_->shard(shard)->tensors()) {
    if (!stored_->contains(name) || shard_of(name) == shard) specs.push_back(tensor.spec);
  }
  return specs;
}

Matrix Source::read(const std::string& shard, const TensorSpec& spec, Index first_row,
                    Index rows) const {
  if (!stored_) return model_.source->read(spec, first_row, rows);
  const auto file = stored_->shard(shard);
  const Matrix whole{spec.type, spec.rows(), spec.columns(), file->at(spec.name).data, file};
  return {spec.type, rows, spec.columns(), whole.row_bytes(first_row), file};
}

std::string Source::identity() const {
  Checksum checksum;
  checksum.add(listing_.config);
  for (const auto& [tensor, shard] : listing_.index.shard_of) {
    checksum.add(tensor);
    checksum.add(shard);
  }
  return checksum.hex();
}

std::string Source::sample(const std::string& shard) const {
  Checksum checksum;
  for (const TensorSpec& spec : tensors_in(shard)) {
    if (spec.rows() == 0) continue;
    checksum.add(read(shard, spec, 0, 1).bytes());
    checksum.add(read(shard, spec, spec.rows() - 1, 1).bytes());
  }
  return checksum.hex();
}

void Source::release_pages() const {
  if (stored_) stored_->release_pages();
}

void Source::unmap() const {
  if (stored_) stored_->unmap();
}

}  // namespace step5::converter
