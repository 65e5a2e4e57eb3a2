#pragma once

#include <map>
#include <tuple>

#include "ref_cuda/memory/layout.hpp"
#include "ref_cuda/memory/stream.hpp"

namespace step5::cuda {

/// Weights on the device. Each is loaded when it is first asked for, and stays until clear().
class ResidentWeights {
 public:
  explicit ResidentWeights(const Stream& stream) : stream_(stream) {}

  /// Widened to FP32.
  const float* floats(const Weight& weight);
  kernels::Matrices matrix(const Weight& weight);
  /// Every expert.
  kernels::Matrices stack(const ExpertStack& stack);
  /// Matrices::scales alone, for a stack whose experts are streamed.
  const float* scales(const ExpertStack& stack);

  void clear();

 private:
  using Key = std::tuple<const WeightSource*, std::string, bool>;

  struct Loaded {
    Memory memory;
    kernels::Matrices matrices;
  };

  const Stream& stream_;
  std::map<Key, Memory, std::less<>> floats_;
  std::map<Key, Loaded, std::less<>> matrices_;
};

}  // namespace step5::cuda
