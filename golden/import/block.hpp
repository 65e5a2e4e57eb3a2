// Rows of one tap in their stored type, and the ways to put them together. Only sums change a bit.
#pragma once

#include <vector>

#include "ref_cpu/formats/dtype.hpp"

namespace step5::dumps {

/// [rows, lines, columns]. A line is a slot or a group where those are kept apart, and otherwise
/// the whole row.
struct Block {
  DType type = DType::f32;
  Index rows = 0;
  Index lines = 1;
  Index columns = 0;
  std::vector<std::byte> bytes;

  bool operator==(const Block&) const = default;
  std::vector<float> floats() const;
};

/// Each line is `repeats` equal runs. Keeps `count` columns of each run, from `first` on.
Block columns_of(const Block& block, Index repeats, Index first, Index count);

/// The blocks have one type and shape, and are joined within each line.
Block side_by_side(const std::vector<Block>& blocks);

/// The blocks have one type. Shorter lines are padded: ids with −1, and floats with 0.
Block stacked(const std::vector<Block>& blocks);

/// The sum, rounded once to F32, BF16 or F16. It is kept as F32, because `check` would take a
/// narrower type for a choice of storage, and overlook the rounding.
Block sum_of(const std::vector<Block>& blocks, DType rounding);

}  // namespace step5::dumps
