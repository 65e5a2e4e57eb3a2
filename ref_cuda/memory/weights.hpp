#pragma once

#include <map>
#include <tuple>

#include "ref_cpu/checkpoint/weight.hpp"
#include "ref_cuda/memory/stream.hpp"

namespace step5::cuda {

/// Weights on the device. Each is loaded when it is first asked for, and stays.
class ResidentWeights {
 public:
  explicit ResidentWeights(const Stream& stream) : stream_(stream) {}

  struct Stack {
    Operand values;       ///< the rows of all experts, in E4M3 or BF16
    const float* scales;  ///< null for BF16
  };

  /// Widened to FP32.
  const float* floats(const Weight& weight);
  /// BF16 rows. For NVFP4 they hold code · s.
  Operand matrix(const Weight& weight);
  /// g for each matrix of the weight; null unless it is NVFP4.
  const float* global_scales(const Weight& weight);
  /// The only way to the experts' weights.
  Stack stack(const ExpertStack& stack);

  void clear() { loaded_.clear(); }

 private:
  const PaddedRows& find(const Weight& weight, DType type);
  Memory load(const Weight& weight, DType type) const;

  const Stream& stream_;
  std::map<std::tuple<const WeightSource*, std::string, bool, DType>, PaddedRows, std::less<>>
      loaded_;
};

}  // namespace step5::cuda
