#pragma once

#include <map>
#include <tuple>

#include "ref_cpu/checkpoint/weight.hpp"
#include "ref_cuda/kernels/products/products.hpp"
#include "ref_cuda/memory/stream.hpp"

namespace step5::cuda {

/// Weights on the device. Each is loaded when it is first asked for, and stays.
class ResidentWeights {
 public:
  explicit ResidentWeights(const Stream& stream) : stream_(stream) {}

  /// Widened to FP32.
  const float* floats(const Weight& weight);
  kernels::Matrices matrix(const Weight& weight);
  kernels::Matrices stack(const ExpertStack& stack);

  void clear() { loaded_.clear(); }

 private:
  const PaddedRows& find(const Weight& weight, DType type);
  Memory load(const Weight& weight, DType type) const;

  const Stream& stream_;
  std::map<std::tuple<const WeightSource*, std::string, bool, DType>, PaddedRows, std::less<>>
      loaded_;
};

}  // namespace step5::cuda
