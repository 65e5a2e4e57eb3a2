// The least of a trace that still fails.
#pragma once

#include "conformance/certify/bisect/observation.hpp"

namespace step5::certify {

/// The first failing row of the observation's finding. Where one row is too little to tell a fault
/// from noise, as few of the earliest rows as will do.
Positions fewest_failing_rows(const Observation& seen, Verdict required,
                              const CheckOptions& options);

/// Writes `trace/`, with those rows of the finding's tap and the inputs that they need, and
/// `expected.safetensors`. Returns the options with which `check` judges that trace.
std::vector<std::string> write_reproducer(const Observation& seen, const Positions& rows,
                                          const CheckOptions& options, const Path& folder);

}  // namespace step5::certify
