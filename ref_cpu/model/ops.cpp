#include "ref_cpu/model/ops.hpp"

#include <algorithm>
#include <numeric>

namespace step5 {

Positions Windows::centred_in(const Positions& rows) const {
  Positions windows = position_range(0, grid * grid / 4);
  std::erase_if(windows, [&](Index window) {
    return !std::ranges::binary_search(rows, source(window, cells / 2));
  });
  return windows;
}

Index RowLayout::width() const {
  return std::reduce(shape.begin(), shape.end(), Index{1}, std::multiplies());
}

}  // namespace step5
