// Makes a failing schedule smaller, for as long as it fails.
#pragma once

#include "conformance/certify/bisect/bisect.hpp"

namespace step5::certify {

/// Leaves the smallest failing job in the reproducer's folder.
Bisection shrink_schedule(Driver& driver, const Model& model, const Job& schedule,
                          const BisectOptions& options);

}  // namespace step5::certify
