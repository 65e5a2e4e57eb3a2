// Finds the verdict and the cause of a tap that failed across a gap.
#pragma once

#include "conformance/noise/assessment.hpp"
#include "conformance/report/report.hpp"

namespace step5::noise {

struct Diagnosis {
  Verdict verdict = Verdict::wrong;
  Positions rows;                       ///< those that are of that class
  std::vector<const Fault*> causes;     ///< any one of them will do; best first
  std::vector<const Fault*> on_top_of;  ///< milder faults that are needed as well
  std::vector<Measurement> measured;
  std::vector<std::string> notes;
};

/// `failure` is the assessment of `rows` under `given`.
Diagnosis diagnose(const Gap& gap, const Edits& given, const Positions& rows,
                   const Assessment& failure);

}  // namespace step5::noise
