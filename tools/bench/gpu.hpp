// The benchmark's sections that need a GPU.
#pragma once

#include <map>

#include "ref_cuda/timings.hpp"
#include "tools/bench/bench.hpp"

namespace step5::bench {

/// The card for which the targets are stated.
constexpr cuda::Ceilings h100{.bytes = 3.0e12, .operations = 801e12};

/// The seconds that the bytes or the operations need, whichever take longer. Operations do not
/// count if their ceiling is unknown.
double floor_seconds(const cuda::Ceilings& ceilings, double bytes, double operations);

/// What the sections share: this card's ceilings, and the peers that Python provides.
class Gpu {
 public:
  explicit Gpu(std::string python);

  const cuda::Ceilings& ceilings() const { return ceilings_; }

  /// Makes a line of a script in tools/peers the peer of one in microseconds. The first call runs
  /// that script, and a peer that fails is skipped.
  void add_peer(Measurement& line, const std::string& name,
                const std::string& script = "torch_kernels.py");

 private:
  std::string python_;
  cuda::Ceilings ceilings_;
  std::map<std::string, std::map<std::string, Measurement>> peers_;  // by script
};

// kernels.cpp
std::vector<Measurement> few_row_products(Gpu& gpu);
std::vector<Measurement> attention_kernels(Gpu& gpu);
std::vector<Measurement> many_row_products(Gpu& gpu);
std::vector<Measurement> indexer_kernels(Gpu& gpu);

/// Prefill and decode of the `wide` fixture, at 4,096 and at 32,768 tokens.
std::vector<Measurement> cuda_model(Gpu& gpu);

/// One overview through the vision tower at the release's size.
std::vector<Measurement> vision_tower(Gpu& gpu);

}  // namespace step5::bench
