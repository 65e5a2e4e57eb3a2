#pragma once

#include <map>

#include "ref_cpu/checkpoint/weight.hpp"
#include "ref_cuda/kernels/products/products.hpp"
#include "ref_cuda/memory/stream.hpp"

namespace step5::cuda {

/// Random matrices in any format, made on the device. The cpu back end reads them back from there.
class DrawnMatrices : public WeightSource {
 public:
  /// `shape` is [outputs, inputs] or [experts, outputs, inputs]. Every row must be whole chunks.
  DrawnMatrices(const Stream& stream, const std::string& name, kernels::WeightFormat format,
                const Shape& shape);

  const kernels::Matrices& on_device() const { return on_device_; }
  /// One matrix cut into projections with these numbers of outputs, whose results follow each other
  /// from `y` on.
  std::vector<kernels::Projection> cut(std::span<const Index> outputs, Index rows, Bf16* y) const;
  /// What a product must read of one matrix.
  double matrix_bytes() const {
    return static_cast<double>(on_device_.stride + on_device_.block_scale_stride);
  }
  /// For a single matrix, `values` alone.
  ExpertStack on_host() const;

  bool contains(const std::string& name) const override { return tensors_.contains(name); }
  void require(const TensorSpec& /*spec*/) const override {}
  Matrix read(const TensorSpec& spec, Index first_row, Index rows) const override;

 private:
  Operand draw(const TensorSpec& spec, double mean, double deviation);

  const Stream& stream_;
  TensorSpec values_;
  TensorSpec fp8_scales_;
  std::map<std::string, Memory> tensors_;
  kernels::Matrices on_device_;
};

}  // namespace step5::cuda
