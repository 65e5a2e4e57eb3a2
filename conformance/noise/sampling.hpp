// The rows that `check --sample` judges.
#pragma once

#include "conformance/replay/evidence.hpp"

namespace step5::noise {

/// At most `count` rows of each target. The taps of one layer get the same, as far as they have
/// them.
Demand sampled(const Evidence& evidence, const Demand& targets, Index count);

}  // namespace step5::noise
