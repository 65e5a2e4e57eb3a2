// Reads the tensors of a GGUF file, and names them as llama.cpp does for the Step family.
#pragma once

#include <optional>

#include "ref_cpu/checkpoint/weight.hpp"
#include "ref_cpu/formats/ggml.hpp"

namespace step5 {

struct GgufTensor {
  Shape shape;  ///< outermost axis first, as in safetensors
  const GgmlType* type = nullptr;
  const std::byte* data = nullptr;

  /// In F32, unless they are stored as floats. The file must outlive the result.
  Matrix read(Index first_row, Index rows) const;
};

/// A mapped file whose header has been validated: every tensor lies inside it.
class GgufFile {
 public:
  explicit GgufFile(const Path& path);

  const MappedFile& mapping() const { return file_; }
  const std::map<std::string, GgufTensor>& tensors() const { return tensors_; }

 private:
  MappedFile file_;
  std::map<std::string, GgufTensor> tensors_;
};

/// The path itself or a folder's files, sorted, if they end in .gguf.
std::vector<Path> gguf_files_in(const Path& path);

/// Of a checkpoint's tensor. Empty for the indexer's, which llama.cpp does not have.
std::optional<std::string> gguf_name(const std::string& tensor);

/// A GGUF holds these with 1 added.
inline bool is_norm_weight(const std::string& tensor) { return tensor.ends_with("norm.weight"); }

}  // namespace step5
