// Reads a checkpoint's BF16 and F32 tensors into memory, as floats.
#pragma once

#include <bit>
#include <cstdint>
#include <filesystem>
#include <fstream>
#include <map>
#include <nlohmann/json.hpp>

#include "arithmetic.hpp"

using Json = nlohmann::json;

class Checkpoint {
 public:
  explicit Checkpoint(const std::filesystem::path& folder)
      : config(Json::parse(std::ifstream(folder / "config.json")).at("text_config")),
        folder_(folder),
        index_(Json::parse(std::ifstream(folder / "model.safetensors.index.json"))) {}

  const Floats& operator[](const std::string& name) {
    if (!loaded_.contains(name)) loaded_.emplace(name, read(name));
    return loaded_.at(name);
  }

  const Json config;

 private:
  template <class Element>
  static std::vector<Element> take(std::istream& file, std::size_t bytes) {
    std::vector<Element> elements(bytes / sizeof(Element));
    file.read(reinterpret_cast<char*>(elements.data()), static_cast<std::streamsize>(bytes));
    if (!file) throw std::runtime_error("a shard is missing or cut short");
    return elements;
  }

  Floats read(const std::string& name) const {
    std::ifstream file(folder_ / index_.at("weight_map").at(name), std::ios::binary);
    const Json tensor = Json::parse(take<char>(file, take<std::uint64_t>(file, 8)[0])).at(name);
    const auto [begin, end] = tensor.at("data_offsets").get<std::array<std::int64_t, 2>>();
    file.seekg(begin, std::ios::cur);
    if (tensor.at("dtype") == "F32") return take<float>(file, end - begin);
    if (tensor.at("dtype") != "BF16") throw std::runtime_error(name + " is not BF16 or F32");
    Floats values;
    values.reserve((end - begin) / 2);
    for (const std::uint32_t bits : take<std::uint16_t>(file, end - begin)) {
      values.push_back(std::bit_cast<float>(bits << 16));
    }
    return values;
  }

  std::filesystem::path folder_;
  Json index_;
  std::map<std::string, Floats> loaded_;
};
