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

/// Where tensors come from: mapped shards, or a generator. Safe to call from several threads.
class WeightSource {
 public:
  virtual ~WeightSource() = default;

  virtual bool contains(const std::string& name) const = 0;
  /// An InputError unless the tensor is there with this type and shape.
  virtual void require(const TensorSpec& spec) const = 0;
  virtual Matrix read(const TensorSpec& spec, Index first_row, Index rows) const = 0;
};

/// Names a tensor without reading it, so that only what is used is ever loaded.
struct Weight {
  const WeightSource* source = nullptr;  ///< null for a tensor that this layer does not have
  TensorSpec spec;
  bool narrowed = false;  ///< rounded to BF16 as it is read

  explicit operator bool() const { return source != nullptr; }
  Matrix read(Index first_row, Index rows) const;
  Matrix read() const { return read(0, spec.rows()); }
  std::vector<float> floats() const { return read().floats(); }
};

/// The same weight, rounded to BF16 before use.
Weight bf(Weight weight);

/// One projection of every routed expert: [experts, outputs, inputs].
struct ExpertStack {
  Weight values;
  Weight scales;  ///< one for each 128 × 128 block; FP8 stacks only

  bool is_fp8() const { return static_cast<bool>(scales); }
  Index outputs() const { return values.spec.shape[1]; }
  Index inputs() const { return values.spec.shape[2]; }
  Matrix values_of(Index expert) const { return values.read(expert * outputs(), outputs()); }
  /// Row-major, [output block, input block].
  std::vector<float> scales_of(Index expert) const;
};

}  // namespace step5
