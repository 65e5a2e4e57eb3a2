#pragma once

#include "conformance/certify/bisect/prober.hpp"

namespace step5::certify {

/// For a fault that goes away under finer taps, because they make the port bypass a fused kernel.
/// Finds the taps that leave the coarse bits alone, and returns the finest observation that still
/// has the fault. `bypass` becomes the span that is left.
Observation narrow_fused_span(Prober& prober, const Observation& coarse, Bisection::Bypass& bypass);

}  // namespace step5::certify
