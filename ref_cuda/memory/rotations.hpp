#pragma once

#include <map>

#include "ref_cpu/checkpoint/config.hpp"
#include "ref_cuda/memory/history.hpp"

namespace step5::cuda {

/// RoPE tables, built on the host and kept on the device from position 0 on.
class Rotations {
 public:
  explicit Rotations(const Stream& stream) : stream_(stream) {}

  /// A row of Rotation for each place.
  Memory at(Rope rope, const Places& places);

 private:
  Tensor build(Rope rope, const Positions& positions) const;

  const Stream& stream_;
  std::map<std::pair<Index, float>, History> tables_;
};

}  // namespace step5::cuda
