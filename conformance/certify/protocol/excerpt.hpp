#pragma once

#include <map>

#include "golden/trace.hpp"

namespace step5::certify {

using RowsByTap = std::map<TapId, Positions>;

/// Copies those of the rows that the trace has, in their stored types, to a new trace in `folder`.
void write_excerpt(const Trace& trace, const Config& config, const RowsByTap& rows,
                   const Path& folder);

/// Copies a trace, with the rows that it lacks among its first `tokens` taken from `donor`.
void write_with_prefix(const Trace& trace, const Trace& donor, Index tokens, const Config& config,
                       const Path& folder);

}  // namespace step5::certify
