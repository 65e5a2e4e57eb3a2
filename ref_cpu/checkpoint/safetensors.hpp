// Reading and writing single safetensors files.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "ref_cpu/base/file.hpp"
#include "ref_cpu/formats/dtype.hpp"

namespace step5 {

using Shape = std::vector<Index>;
using Metadata = std::map<std::string, std::string>;

struct TensorSpec {
  std::string name;
  DType type = DType::f32;
  Shape shape;

  Index elements() const;
  Index bytes() const { return elements() * size_of(type); }
  /// Any tensor can be seen as a matrix: the last axis by all the others.
  Index columns() const { return shape.empty() ? 1 : shape.back(); }
  Index rows() const { return columns() == 0 ? 0 : elements() / columns(); }
  /// Such as "BF16 [768, 4096]".
  std::string describe() const;

  /// An InputError that starts with `origin`, unless is_readable(type).
  void require_readable(std::string_view origin) const;
};

/// A tensor inside a mapped file.
struct StoredTensor {
  TensorSpec spec;
  const std::byte* data = nullptr;

  std::vector<float> floats() const;
  std::vector<Index> integers() const;
};

/// A mapped file whose header has been validated: every tensor lies inside it.
class SafetensorsFile {
 public:
  /// With `allowed`, a tensor that reaches past the end of the file has null data.
  enum class Truncation { refused, allowed };

  explicit SafetensorsFile(Path path, Truncation truncation = Truncation::refused);

  const Path& path() const { return path_; }
  const MappedFile& mapping() const { return file_; }
  /// The size that the header implies.
  Index whole_bytes() const { return whole_bytes_; }
  const Metadata& metadata() const { return metadata_; }
  const std::map<std::string, StoredTensor>& tensors() const { return tensors_; }
  /// Null when absent.
  const StoredTensor* find(const std::string& name) const;
  /// An InputError when absent.
  const StoredTensor& at(const std::string& name) const;

 private:
  Path path_;
  MappedFile file_;
  Index whole_bytes_ = 0;
  Metadata metadata_;
  std::map<std::string, StoredTensor> tensors_;
};

/// Writes tensors that are declared up front and filled piece by piece, so that a file need not
/// fit in memory. The file appears at commit().
class SafetensorsWriter {
 public:
  /// For `draft`, see AtomicFile.
  SafetensorsWriter(const Path& path, std::vector<TensorSpec> tensors,
                    const Metadata& metadata = {}, const Path& draft = {});

  void append(const std::string& name, std::span<const std::byte> bytes);
  /// Rounds the values to the tensor's float type, or converts them to I32.
  void append(const std::string& name, std::span<const float> values);
  /// Takes the tensor as filled, by an earlier writer of the same draft.
  void keep(const std::string& name);
  void sync_draft() const { file_.sync_draft(); }
  void commit();

 private:
  struct Extent {
    DType type;
    Index next;
    Index end;
  };

  AtomicFile file_;
  Index data_start_ = 0;
  std::map<std::string, Extent> extents_;
};

/// The file itself, or a folder's .safetensors files that are not hidden, sorted.
std::vector<Path> safetensors_in(const Path& path);

/// The text with control characters escaped, for names that come from a file.
std::string printable(std::string_view text);

}  // namespace step5
