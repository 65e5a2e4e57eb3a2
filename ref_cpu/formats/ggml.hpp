// The tensor types of GGUF files.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>

#include "ref_cpu/base/index.hpp"

namespace step5 {

struct GgmlType {
  std::uint32_t id;
  std::string_view name;
  Index block;  ///< elements
  Index bytes;  ///< of a block
  void (*decode_block)(const std::uint8_t* block, float* values);

  /// `values` holds whole blocks.
  void decode(const std::byte* blocks, std::span<float> values) const;
};

/// The floats, the 4, 5 and 8-bit blocks, the K-quants, and IQ4_NL, which those fall back to.
std::span<const GgmlType> ggml_types();

}  // namespace step5
