// Splits a check by layer, for several machines.
#pragma once

#include "conformance/replay/evidence.hpp"

namespace step5 {

constexpr Index max_shards = 1 << 16;

struct Shard {
  Index index = 0;
  Index count = 1;
};

/// "I/N", or "auto" for the rank that Open MPI or Slurm gave this process, and 0/1 under neither.
Shard parse_shard(const std::string& text);

/// The targets, cut wherever the trace holds all that later layers need from earlier ones.
std::vector<Demand> independent_spans(const Evidence& evidence, const Demand& targets);

/// The shard's consecutive share of those spans. It is empty if there are more shards than spans.
Demand share_of(const Evidence& evidence, const Demand& targets, Shard shard);

/// A hash that tells one trace and choice of rows from another, without reading all of it.
std::string fingerprint(const Evidence& evidence, const Demand& targets);

}  // namespace step5
