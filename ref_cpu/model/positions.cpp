#include "ref_cpu/model/positions.hpp"

#include <algorithm>
#include <numeric>

namespace step5 {

Positions position_range(Index first, Index end) {
  Positions positions(std::max<Index>(end - first, 0));
  std::iota(positions.begin(), positions.end(), first);
  return positions;
}

Positions united(const Positions& a, const Positions& b) {
  Positions result;
  std::ranges::set_union(a, b, std::back_inserter(result));
  return result;
}

Positions shared(const Positions& a, const Positions& b) {
  Positions result;
  std::ranges::set_intersection(a, b, std::back_inserter(result));
  return result;
}

Positions shifted(Positions positions, Index by) {
  for (Index& position : positions) position += by;
  return positions;
}

std::vector<Positions> in_blocks(const Positions& positions, Index block) {
  std::vector<Positions> blocks;
  for (Index first = 0; first < std::ssize(positions); first += block) {
    blocks.emplace_back(positions.begin() + first,
                        positions.begin() + std::min(first + block, std::ssize(positions)));
  }
  return blocks;
}

Positions sample(const Positions& positions, Index count) {
  if (std::ssize(positions) <= count) return positions;
  Positions chosen;
  for (Index i = 0; i < count; ++i) {
    chosen.push_back(positions[i * (std::ssize(positions) - 1) / (count - 1)]);
  }
  return chosen;
}

Positions without(const Positions& a, const Positions& b) {
  Positions result;
  std::ranges::set_difference(a, b, std::back_inserter(result));
  return result;
}

}  // namespace step5
