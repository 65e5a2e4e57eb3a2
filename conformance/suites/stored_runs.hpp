// Every back end against the stored hashes of the project's own runs.
#pragma once

#include "conformance/backends.hpp"
#include "conformance/outcome.hpp"

namespace step5 {

/// Repeats the run that a digest's provenance describes, and compares every hash.
Outcome check_stored_run(const Path& digest, Backend backend);

}  // namespace step5
