// The rules of a schedule: which tokens of which sequences go through the model together.
#pragma once

#include "conformance/certify/protocol/job.hpp"

namespace step5::certify {

/// Why the steps cannot be followed; empty if they can.
std::string flaw_in_schedule(const std::vector<Sequence>& sequences,
                             const std::vector<Step>& steps);

/// Makes each `prefill` the position from which the sequence is fed one token at a time.
void set_prefills(std::vector<Sequence>& sequences, const std::vector<Step>& steps);

/// The job's own, or for another kind those in which its sequences take turns.
std::vector<Step> steps_of(const Job& job);

/// The first position of each of a sequence's feeds.
Positions feed_starts(const std::vector<Sequence>& sequences, const std::vector<Step>& steps,
                      Index sequence);

/// The sequence's prefix, as a hit on the sequence that computed its last token.
Prefix origin_of(const std::vector<Sequence>& sequences, Prefix prefix);

}  // namespace step5::certify
