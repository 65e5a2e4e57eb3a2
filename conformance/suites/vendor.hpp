// The reference against what was recorded from hardware and from the vendor's code.
#pragma once

#include "conformance/backends.hpp"
#include "conformance/outcome.hpp"

namespace step5 {

// `folder` holds the recordings. The back end must be available.

/// Tensor-core results, bit for bit. On `cpu`, with every kernel that this machine can run.
Outcome check_dot16(const Path& folder, Backend backend);

/// The indexer's selections up to a million tokens, and hard rows for the selector alone.
Outcome check_indexer(const Path& folder, Backend backend);

/// Replays one of the vendor's traces, which must be conformant.
Outcome check_recording(const Path& folder, const std::string& name, bool fills_gaps);

}  // namespace step5
