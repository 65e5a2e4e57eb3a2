// The benchmark's sections that need a GPU.
#pragma once

#include <map>
#include <optional>

#include "ref_cuda/timings.hpp"
#include "tools/bench/bench.hpp"

namespace step5::bench {

/// The card for which the targets are stated.
constexpr cuda::Ceilings h100{.bytes = 3.0e12, .operations = 801e12};

/// The seconds that the bytes or the operations need, whichever take longer. Operations do not
/// count if their ceiling is unknown.
double floor_seconds(const cuda::Ceilings& ceilings, double bytes, double operations);

/// What the sections share: this card's ceilings, and the peers that PyTorch provides.
class Gpu {
 public:
  explicit Gpu(std::string python);

  const cuda::Ceilings& ceilings() const { return ceilings_; }

  /// Makes a line of tools/peers/torch_kernels.py the peer of one in microseconds. The first call
  /// runs that script.
  void add_torch_peer(Measurement& line, const std::string& name);

 private:
  std::string python_;
  cuda::Ceilings ceilings_;
  std::optional<std::map<std::string, Measurement>> torch_;
};

// kernels.cpp
std::vector<Measurement> few_row_products(Gpu& gpu);
std::vector<Measurement> attention_kernels(Gpu& gpu);
std::vector<Measurement> many_row_products(Gpu& gpu);
std::vector<Measurement> indexer_kernels(Gpu& gpu);

/// Prefill and decode of the `wide` fixture, at 4,096 and at 32,768 tokens.
std::vector<Measurement> cuda_model(Gpu& gpu);

}  // namespace step5::bench
