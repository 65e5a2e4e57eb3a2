#include "golden/converter/headers.hpp"

#include "ref_cpu/base/error.hpp"

namespace step5::converter {
namespace {

std::set<std::string> safetensors_files_in(const Path& folder) {
  std::set<std::string> names;
  for (const auto& entry : std::filesystem::directory_iterator(folder)) {
    if (entry.path().extension() == ".safetensors") names.insert(entry.path().filename());
  }
  return names;
}

/// Null if there is no header to read.
std::shared_ptr<const SafetensorsFile> survey_shard(const Path& folder, const std::string& name,
                                                    Inspection& inspection) {
  ShardSurvey& shard = inspection.shards.emplace_back(ShardSurvey{name, "missing"});
  std::error_code error;
  if (!std::filesystem::exists(folder / name, error)) {
    inspection.missing.push_back(name + " is not there");
    return nullptr;
  }
  const auto size = std::filesystem::file_size(folder / name, error);
  shard.bytes = error ? 0 : static_cast<Index>(size);
  try {
    auto file =
        std::make_shared<SafetensorsFile>(folder / name, SafetensorsFile::Truncation::allowed);
    shard.state = shard.bytes < file->whole_bytes() ? "truncated" : "whole";
    if (shard.state == "truncated") {
      inspection.missing.push_back(
          fmt::format("{} has {} of its {} bytes", name, shard.bytes, file->whole_bytes()));
    }
    return file;
  } catch (const InputError& refusal) {
    shard.state = "unreadable";
    inspection.missing.emplace_back(refusal.what());
    return nullptr;
  }
}

}  // namespace

const StoredTensor* Headers::find(const std::string& tensor) const {
  const auto shard = index.shard_of.find(tensor);
  if (shard == index.shard_of.end() || !files.contains(shard->second)) return nullptr;
  return files.at(shard->second)->find(tensor);
}

Headers read_headers(const Path& folder, Inspection& inspection) {
  Headers headers;
  const bool has_index = std::filesystem::exists(folder / index_file_name);
  const std::set<std::string> on_disk = safetensors_files_in(folder);
  std::set<std::string> listed;
  if (has_index) {
    headers.index = read_shard_index(folder);
    for (const auto& [tensor, shard] : headers.index.shard_of) listed.insert(shard);
  } else if (on_disk.contains(single_shard_name)) {
    listed = {single_shard_name};
  } else {
    inspection.missing.push_back(fmt::format("{} is not there", index_file_name));
    listed = on_disk;
  }

  for (const std::string& name : listed) {
    const auto file = survey_shard(folder, name, inspection);
    if (!file) continue;
    headers.files[name] = file;
    if (has_index) continue;
    for (const auto& [tensor, stored] : file->tensors())
      headers.index.shard_of.emplace(tensor, name);
  }
  for (const std::string& name : on_disk) {
    if (!listed.contains(name)) inspection.unlisted_shards.push_back(name);
  }
  headers.is_index_whole = has_index || headers.files.contains(single_shard_name);
  return headers;
}

}  // namespace step5::converter
