// What the report says of a tap that was judged against noise.
#pragma once

#include "conformance/noise/diagnosis.hpp"

namespace step5::noise {

/// Empty for a choice.
std::optional<NoiseLevels> levels_of(const Gap& gap, const Assessment& found);

Finding describe(const Gap& gap, const Edits& given, const Assessment& failure,
                 const Diagnosis& diagnosis);

/// Of rows that are not finite, or no valid choice.
Finding describe_unusable(const Evidence& evidence, NodeId node, const Positions& judged,
                          const Positions& unusable);

}  // namespace step5::noise
