// Simpler schedules that are made from one.
#pragma once

#include "conformance/certify/protocol/job.hpp"

namespace step5::certify {

struct Reduction {
  std::string what;
  Job job;  ///< only its sequences and steps count
};

/// Valid schedules, the boldest first. `position` of `sequence` is the first row that fails.
std::vector<Reduction> reductions_of(const Job& job, Index sequence, Index position);

/// Such as "2 sequences in 3 steps, with a prefix hit".
std::string describe_schedule(const Job& job);

}  // namespace step5::certify
