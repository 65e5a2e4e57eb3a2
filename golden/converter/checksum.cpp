#include "golden/converter/checksum.hpp"

#include <fcntl.h>

#include <optional>

#include "ref_cpu/base/error.hpp"

namespace step5::converter {

ShardChecksum::ShardChecksum(const std::vector<TensorSpec>& tensors) {
  for (const TensorSpec& spec : tensors) tensors_[spec.name].add(spec.describe());
}

void ShardChecksum::add(const std::string& tensor, std::span<const std::byte> bytes) {
  tensors_.at(tensor).add(bytes);
}

std::string ShardChecksum::hex() const {
  Checksum all;
  for (const auto& [name, checksum] : tensors_) {
    all.add(name);
    all.add(checksum.hex());
  }
  return all.hex();
}

std::string read_back(const Path& shard, const std::function<void(Index)>& advance) {
  std::optional<SafetensorsFile> file;
  try {
    const Descriptor cached(::open(shard.c_str(), O_RDONLY | O_NONBLOCK | O_CLOEXEC));
    ::posix_fadvise(cached.get(), 0, 0, POSIX_FADV_DONTNEED);
    file.emplace(shard);
  } catch (const InputError&) {
    return "";
  }
  std::vector<TensorSpec> specs;
  for (const auto& [name, tensor] : file->tensors()) specs.push_back(tensor.spec);
  ShardChecksum checksum(specs);
  for (const auto& [name, tensor] : file->tensors()) {
    for (Index first = 0; first < tensor.spec.bytes(); first += piece_bytes) {
      const Index count = std::min(piece_bytes, tensor.spec.bytes() - first);
      checksum.add(name, std::span(tensor.data + first, count));
      file->mapping().release_pages();
      advance(count);
    }
  }
  return checksum.hex();
}

}  // namespace step5::converter
