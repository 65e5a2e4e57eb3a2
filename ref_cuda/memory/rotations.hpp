#pragma once

#include <map>

#include "ref_cpu/checkpoint/config.hpp"
#include "ref_cpu/scalar/formulas.hpp"
#include "ref_cuda/memory/tensor.hpp"

namespace step5::cuda {

/// RoPE tables. Of each, only the stretch around the latest pass is kept.
class Rotations {
 public:
  explicit Rotations(const Stream& stream) : stream_(stream) {}

  /// A row of Rotation for each place.
  Memory at(Rope rope, const Places& places);
  /// The tower's whole table.
  const Rotation* on_grid(Index dim, Index grid, float theta);

 private:
  struct Table {
    Memory frequencies;
    Tensor stretch;
  };

  Tensor build(const Table& table, Rope rope, const Places& places) const;

  const Stream& stream_;
  std::map<std::pair<Index, float>, Table> tables_;
  std::map<std::tuple<Index, Index, float>, Memory> grids_;
};

}  // namespace step5::cuda
