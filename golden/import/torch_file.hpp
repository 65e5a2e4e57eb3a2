// The tensors in a file that torch.save wrote.
#pragma once

#include "ref_cpu/checkpoint/safetensors.hpp"

namespace step5::dumps {

class TorchFile {
 public:
  /// A view of one of the file's storages.
  struct View {
    TensorSpec spec;
    std::string entry;  ///< of the zip archive
    Index offset = 0;   ///< in elements, as the strides are
    Shape strides;
  };

  explicit TorchFile(Path path);

  /// Each is named by the keys and places that lead to it, joined by dots. A lone one is "tensor".
  const std::map<std::string, View>& tensors() const { return tensors_; }
  /// Row-major.
  std::vector<std::byte> read(const View& view) const;

 private:
  Path path_;
  std::map<std::string, View> tensors_;
};

inline bool is_torch_file(const Path& file) {
  return file.extension() == ".pt" || file.extension() == ".pth";
}

}  // namespace step5::dumps
