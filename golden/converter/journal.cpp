#include "golden/converter/journal.hpp"

#include "ref_cpu/base/json.hpp"
#include "ref_cpu/base/json_size.hpp"

namespace step5::converter {
namespace {

ShardRecord parse_shard(const JsonField& field) {
  ShardRecord shard{field["bytes"].integer(0, INT64_MAX),
                    field["checksum"].string(),
                    field["source_sample"].string(),
                    {}};
  const JsonField tensors = field["tensors"];
  for (Index i = 0; i < tensors.list_size(); ++i) {
    const JsonField tensor = tensors[i];
    shard.tensors.push_back(
        {tensor["name"].string(), tensor["from"].string(), tensor["weights"].integer(0, INT64_MAX),
         tensor["relative_error"].number(), tensor["worst_relative_error"].number(),
         tensor["largest_error"].number()});
  }
  return shard;
}

OrderedJson shard_json(const ShardRecord& shard) {
  OrderedJson tensors = OrderedJson::array();
  for (const TensorReport& tensor : shard.tensors) {
    tensors.push_back({{"name", tensor.name},
                       {"from", tensor.from},
                       {"weights", tensor.weights},
                       {"relative_error", tensor.relative_error},
                       {"worst_relative_error", tensor.worst_relative_error},
                       {"largest_error", tensor.largest_error}});
  }
  return {{"bytes", shard.bytes},
          {"checksum", shard.checksum},
          {"source_sample", shard.source_sample},
          {"tensors", tensors}};
}

Listing parse_listing(const JsonField& field, const Path& path) {
  Listing listing{field["config"].string(), field["metadata"].object().dump(), {path, {}}};
  parse_config(listing.config, path.string() + ": replaced.config");  // blames the right file
  require_few_keys(listing.metadata, path.string() + ": replaced.metadata");
  const JsonField map = field["weight_map"];
  for (const auto& [name, ignored] : map.object().items()) {
    listing.index.add(name, map[name].string());
  }
  return listing;
}

}  // namespace

std::optional<Journal> Journal::read(const Path& folder) {
  Journal journal;
  journal.finished = !std::filesystem::exists(folder / journal_file_name);
  const Path path = folder / (journal.finished ? record_file_name : journal_file_name);
  const std::optional<Json> json = journal_format.read(path);
  if (!json) return std::nullopt;

  const JsonField top(*json, path.string());
  const JsonField recipe = top["recipe"];
  if (recipe.string() != "experts" && recipe.string() != "all") recipe.fail("experts or all");
  journal.recipe = recipe_named(recipe.string());
  journal.source_identity = top["source"].string();

  const JsonField shards = top["shards"];
  for (const auto& [name, ignored] : shards.object().items()) {
    if (Path(name).filename() != name) shards.fail("names of files in this folder");
    journal.shards[name] = parse_shard(shards[name]);
  }
  if (top.has("replaced")) journal.replaced = parse_listing(top["replaced"], path);
  return journal;
}

std::string Journal::text() const {
  OrderedJson json = journal_format.blank();
  json.update({{"recipe", name_of(recipe)},
               {"source", source_identity},
               {"shards", OrderedJson::object()}});
  for (const auto& [name, shard] : shards) json["shards"][name] = shard_json(shard);
  if (replaced) {
    json["replaced"] = {{"config", replaced->config},
                        {"metadata", OrderedJson::parse(replaced->metadata)},
                        {"weight_map", Json(replaced->index.shard_of)}};
  }
  return to_text(json);
}

}  // namespace step5::converter
