#include "conformance/certify/suite/checkpoints.hpp"

#include <fmt/core.h>
#include <xxhash.h>

#include <fstream>

#include "fixtures/custom_config.hpp"
#include "fixtures/harsh.hpp"
#include "fixtures/probes.hpp"
#include "golden/converter/convert.hpp"
#include "ref_cpu/base/error.hpp"
#include "ref_cpu/base/json.hpp"
#include "ref_cpu/checkpoint/shards.hpp"

namespace step5::certify {
namespace {

std::string config_of(const std::string& fixture, bool is_bf16) {
  if (fixture == "ragged") {  // every K is 16 past a multiple of 128
    return customize_config(config_of("mini", is_bf16),
                            {"hidden_size=272", "intermediate_size=528",
                             "moe_intermediate_size=400", "share_expert_dim=144"},
                            fixture)
        .text;
  }
  if (fixture == "lean-mtp")
    return customize_config(config_of("lean", is_bf16), {"num_nextn_predict_layers=3"}, fixture)
        .text;
  if (fixture == "mini" || fixture == "harsh")
    return std::string(fixture_config(is_bf16 ? "mini-bf16" : "mini"));
  if (!is_bf16) return std::string(fixture_config(fixture));
  OrderedJson config = OrderedJson::parse(fixture_config(fixture));
  config.erase("quantization_config");
  return to_text(config);
}

/// Our converter gives gate and up one global scale. Other converters do not.
void part_gate_and_up_scales(const Path& folder) {
  std::filesystem::remove(folder / "conversion.json");
  for (const auto& [name, shard] : read_shard_index(folder).shard_of) {
    if (!name.ends_with("up_proj.weight_scale_2")) continue;
    const SafetensorsFile file(folder / shard);
    std::vector<float> scales = file.at(name).floats();
    scale(scales, 0.625F);
    std::fstream out(folder / shard, std::ios::binary | std::ios::in | std::ios::out);
    out.seekp(file.at(name).data - file.mapping().bytes().data());
    out.write(reinterpret_cast<const char*>(scales.data()), Index(scales.size() * sizeof(float)));
    if (!out.flush()) throw EnvironmentError("{}: cannot be written", (folder / shard).string());
  }
}

}  // namespace

Checkpoints::Checkpoints(const Path& folder, Seed seed)
    : folder_(std::filesystem::absolute(folder.empty() ? scratch_.emplace().path() : folder)),
      seed_(seed) {}

const Checkpoint& Checkpoints::get(const std::string& fixture, const std::string& experts) {
  const std::string name = experts == "fp8" ? fixture : fixture + "-" + experts;
  if (written_.contains(name)) return written_.at(name);

  const Path folder = folder_of(name);
  if (experts == "nvfp4") {
    // A conversion takes up what an earlier one left, which these scales have spoilt.
    if (is_harsh(fixture) && std::filesystem::exists(folder / index_file_name))
      std::filesystem::remove_all(folder);
    converter::convert(get(fixture, "fp8").folder, folder);
    if (is_harsh(fixture)) part_gate_and_up_scales(folder);
    return add(name, experts);
  }
  const std::string config = config_of(fixture, experts == "bf16");
  if (is_harsh(fixture)) {
    write_edited(config, seed_, folder, harsh_edit(parse_config(config, name), seed_));
  } else {
    write_synthetic(config, seed_, folder);
  }
  return add(name, experts);
}

const Checkpoint& Checkpoints::probe(const std::string& part, bool real_widths) {
  const std::string name = "probe-" + part;
  if (written_.contains(name)) return written_.at(name);
  write_probe(part, real_widths, seed_, folder_of(name));
  return add(name, part == "fp8" ? "fp8" : "bf16");
}

Path Checkpoints::folder_of(const std::string& name) const {
  return folder_ / fmt::format("{}-seed{}", name, seed_);
}

const Checkpoint& Checkpoints::add(const std::string& name, const std::string& experts) {
  const Path folder = folder_of(name);
  Checkpoint checkpoint{{name, experts, file_hashes(folder)}, folder, open_checkpoint(folder)};
  return written_.emplace(name, std::move(checkpoint)).first->second;
}

std::vector<FixtureRecord> Checkpoints::records() const {
  std::vector<FixtureRecord> records;
  for (const auto& [name, checkpoint] : written_) records.push_back(checkpoint.record);
  return records;
}

std::map<std::string, std::string> file_hashes(const Path& path) {
  if (!std::filesystem::is_directory(path)) {
    const MappedFile file(path);
    const auto hash = XXH3_64bits(file.bytes().data(), file.bytes().size());
    return {{path.filename(), fmt::format("{:016x}", hash)}};
  }
  std::map<std::string, std::string> hashes;
  for (const auto& entry : std::filesystem::directory_iterator(path)) {
    if (entry.is_regular_file()) hashes.merge(file_hashes(entry.path()));
  }
  return hashes;
}

}  // namespace step5::certify
