#pragma once

#include "ref_cpu/model/rows.hpp"
#include "ref_cpu/scalar/formulas.hpp"

namespace step5::scalar {

/// The regions all of whose tokens are among the positions.
Positions complete_regions(const Positions& positions, Index region);

/// The ids of the best `count` scores by (score descending, id ascending), in ascending order.
std::vector<Index> radix_top(std::span<const float> scores, Index count);

/// A choice cannot be made among scores that are not finite, so they are an InputError.
void require_finite_score(float score, Index position);

}  // namespace step5::scalar
