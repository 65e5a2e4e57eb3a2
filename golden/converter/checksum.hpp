#pragma once

#include <functional>

#include "golden/hash.hpp"
#include "ref_cpu/checkpoint/safetensors.hpp"

namespace step5::converter {

/// Files are hashed in pieces of this size, which bounds the memory that it takes.
constexpr Index piece_bytes = Index{32} << 20;

/// XXH3-64 of bytes and strings.
class Checksum {
 public:
  void add(std::span<const std::byte> bytes) { hasher_.add_bytes(bytes); }
  /// With a zero byte after it.
  void add(const std::string& text) {
    add(std::as_bytes(std::span(text.c_str(), text.size() + 1)));
  }
  std::string hex() const { return hasher_.hex(); }

 private:
  Hasher hasher_;
};

/// Covers every tensor's name, type, shape and bytes, in whatever order the tensors are filled.
class ShardChecksum {
 public:
  explicit ShardChecksum(const std::vector<TensorSpec>& tensors);

  void add(const std::string& tensor, std::span<const std::byte> bytes);
  std::string hex() const;

 private:
  std::map<std::string, Checksum> tensors_;
};

/// The ShardChecksum of a file, read from the disk and not from the page cache. Empty if the file
/// is missing or is no safetensors file. `advance` is given the bytes of each piece.
std::string read_back(const Path& shard, const std::function<void(Index)>& advance);

}  // namespace step5::converter
