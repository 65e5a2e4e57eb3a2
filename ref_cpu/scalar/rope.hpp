#pragma once

#include <vector>

#include "ref_cpu/checkpoint/config.hpp"
#include "ref_cpu/scalar/formulas.hpp"

namespace step5 {

/// The RoPE table, row by row. Every step is rounded to FP32: FP64 would give another table.
class RopeTable {
 public:
  explicit RopeTable(Rope rope);

  const std::vector<float>& frequencies() const { return frequencies_; }
  /// One rotation for each pair (j, j + span/2).
  std::vector<Rotation> at(Index position) const;

 private:
  std::vector<float> frequencies_;
};

/// The tower's table, as [coordinate, dim / 4]. Unlike the text model's, its angles are rounded to
/// BF16 before their cosine and sine are taken.
std::vector<Rotation> grid_rotations(Index dim, Index grid, float theta);

}  // namespace step5
