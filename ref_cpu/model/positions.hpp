#pragma once

#include <vector>

#include "ref_cpu/base/index.hpp"

namespace step5 {

/// Token positions (or region ids), ascending and without repeats.
using Positions = std::vector<Index>;

Positions position_range(Index first, Index end);

Positions united(const Positions& a, const Positions& b);
Positions shared(const Positions& a, const Positions& b);
Positions without(const Positions& a, const Positions& b);

Positions shifted(Positions positions, Index by);

std::vector<Positions> in_blocks(const Positions& positions, Index block);

/// At most `count` of them, which must be two or more, evenly spread from the first to the last.
Positions sample(const Positions& positions, Index count);

}  // namespace step5
