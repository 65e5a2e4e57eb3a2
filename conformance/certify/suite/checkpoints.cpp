#include "conformance/certify/suite/checkpoints.hpp"

#include <fmt/core.h>
#include <xxhash.h>

#include "golden/converter/convert.hpp"
#include "ref_cpu/base/json.hpp"
#include "ref_cpu/checkpoint/shards.hpp"

namespace step5::certify {
namespace {

std::string config_in_bf16(const std::string& fixture) {
  if (fixture == "mini") return std::string(fixture_config("mini-bf16"));
  OrderedJson config = OrderedJson::parse(fixture_config(fixture));
  config.erase("quantization_config");
  return to_text(config);
}

}  // namespace

Checkpoints::Checkpoints(const Path& folder, Seed seed)
    : folder_(std::filesystem::absolute(folder.empty() ? scratch_.emplace().path() : folder)),
      seed_(seed) {}

const Checkpoint& Checkpoints::get(const std::string& fixture, const std::string& experts) {
  const std::string name = experts == "fp8" ? fixture : fixture + "-" + experts;
  if (written_.contains(name)) return written_.at(name);

  const Path folder = folder_ / fmt::format("{}-seed{}", name, seed_);
  if (experts == "nvfp4") {
    converter::convert(get(fixture, "fp8").folder, folder);
  } else if (experts == "bf16") {
    write_synthetic(config_in_bf16(fixture), seed_, folder);
  } else {
    write_synthetic(fixture_config(fixture), seed_, folder);
  }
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
