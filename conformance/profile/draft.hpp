#pragma once

#include "conformance/profile/profile.hpp"
#include "golden/trace.hpp"

namespace step5 {

/// Adds to `start` the declarations that make the given rows pass, a tap at a time. It never
/// accepts a `wrong` fault, and leaves alone a tap that no declaration explains.
Profile draft_from_rows(const Model& model, const Trace& trace, const Demand& targets,
                        Profile start);

}  // namespace step5
