#pragma once

#include "ref_cpu/checkpoint/safetensors.hpp"

namespace step5 {

bool is_npy(std::span<const std::byte> file);

/// The array of a .npy file, row-major and little-endian whatever the file's order.
class NpyArray {
 public:
  /// The file's bytes must outlive the array. NumPy has no name for BF16 or FP8 and saves them as
  /// opaque bytes; `opaque` says what such elements are. Errors start with `origin`.
  NpyArray(std::span<const std::byte> file, const std::string& origin,
           std::optional<DType> opaque = std::nullopt);

  StoredTensor tensor() const { return {spec_, reordered_.empty() ? data_ : reordered_.data()}; }

 private:
  TensorSpec spec_;
  const std::byte* data_ = nullptr;
  std::vector<std::byte> reordered_;
};

/// Row-major elements of `size` bytes, with axis `order[i]` of `shape` as axis i.
std::vector<std::byte> transposed(const std::byte* data, Index size, const Shape& shape,
                                  const std::vector<Index>& order);

}  // namespace step5
