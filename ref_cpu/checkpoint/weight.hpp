// The one interface through which weights arrive, wherever they are kept.
#pragma once

#include <memory>
#include <vector>

#include "ref_cpu/checkpoint/safetensors.hpp"

namespace step5 {

/// Rows of a tensor in their stored type. Keeps its memory alive.
struct Matrix {
  DType type = DType::bf16;
  Index rows = 0;
  Index columns = 0;
  const std::byte* data = nullptr;
  std::shared_ptr<const void> owner;

  const std::byte* row_bytes(Index row) const { return data + row * columns * size_of(type); }
  std::span<const std::byte> bytes() const { return {data, row_bytes(rows)}; }
  std::vector<float> row(Index row) const;
  std::vector<float> floats() const;
};

/// Rounds floats to `type` and keeps them as a matrix.
Matrix make_matrix(DType type, std::span<const float> values, Index columns);

/// The matrix itself if it is BF16 or E4M3, and otherwise rounded to BF16.
Matrix dot16_operand(Matrix matrix);

/// How an NVFP4 matrix or stack is stored.
struct Nvfp4Tensors {
  TensorSpec codes, block_scales, global_scales;
};

/// `logical` is named "….weight", with the shape [outputs, inputs] or [experts, outputs, inputs].
Nvfp4Tensors nvfp4_tensors(const TensorSpec& logical);

/// Where tensors come from: mapped shards, or a generator. Safe to call from several threads.
class WeightSource {
 public:
  virtual ~WeightSource() = default;

  virtual bool contains(const std::string& name) const = 0;
  /// An InputError unless the tensor is there with this type and shape.
  virtual void require(const TensorSpec& spec) const = 0;
  /// A source may give another float type than the spec's: go by Matrix::type.
  virtual Matrix read(const TensorSpec& spec, Index first_row, Index rows) const = 0;
  /// Takes what has been read from mapped files out of the resident set. Matrices stay valid.
  virtual void release_pages() const {}
};

/// Names a tensor without reading it, so that only what is used is ever loaded.
struct Weight {
  const WeightSource* source = nullptr;  ///< null for a tensor that this layer does not have
  TensorSpec spec;
  bool narrowed = false;  ///< rounded to BF16 as it is read
  /// Stored as nvfp4_tensors(spec). The spec keeps the logical shape, and read() gives code · s in
  /// BF16, which is exact and still lacks global_scale().
  bool nvfp4 = false;
  /// A convolution's stored shape. The spec has it as the matrix [outputs, all the other axes].
  Shape kernel;

  explicit operator bool() const { return source != nullptr; }
  Matrix read(Index first_row, Index rows) const;
  Matrix read() const { return read(0, spec.rows()); }
  std::vector<float> floats() const { return read().floats(); }

  /// g of an NVFP4 matrix, or of one matrix in a stack; 1 in any other format.
  float global_scale(Index matrix = 0) const;
  /// read() · global_scale(), in FP32.
  Matrix dequantized(Index first_row, Index rows) const;
  Matrix dequantized() const { return dequantized(0, spec.rows()); }
};

/// The same weight, rounded to BF16 before use.
Weight bf(Weight weight);

/// One projection of every routed expert: [experts, outputs, inputs].
struct ExpertStack {
  Weight values;
  Weight scales;  ///< one for each 128 × 128 block; FP8 stacks only

  bool is_fp8() const { return static_cast<bool>(scales); }
  bool is_nvfp4() const { return values.nvfp4; }
  Index outputs() const { return values.spec.shape[1]; }
  Index inputs() const { return values.spec.shape[2]; }
  /// Without the FP8 scales or the global scale.
  Matrix values_of(Index expert) const { return values.read(expert * outputs(), outputs()); }
  /// Row-major, [output block, input block].
  std::vector<float> scales_of(Index expert) const;
  float global_scale_of(Index expert) const { return values.global_scale(expert); }
  /// The expert's matrix with every scale multiplied in, in FP32.
  Matrix dequantized(Index expert) const;
};

}  // namespace step5
