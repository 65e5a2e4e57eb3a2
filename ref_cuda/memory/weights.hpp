#pragma once

#include <tuple>
#include <unordered_map>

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

  struct HashOfName {
    using is_transparent = void;
    std::size_t operator()(const auto& key) const {
      return std::hash<std::string>{}(std::get<1>(key));
    }
  };
  /// Not a tree: streamed experts empty the host's caches in every layer, and each level would
  /// miss.
  template <class Value>
  using ByKey = std::unordered_map<Key, Value, HashOfName, std::equal_to<>>;

  struct Loaded {
    Memory memory;
    kernels::Matrices matrices;
  };

  const Stream& stream_;
  ByKey<Memory> floats_;
  ByKey<Loaded> matrices_;
};

}  // namespace step5::cuda
