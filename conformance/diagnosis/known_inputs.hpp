// The class and the cause of a failure in an op whose inputs are known, exactly or within bounds.
// It depends on that op alone. Gaps that are too long for bounds go to noise/diagnosis.hpp.
#pragma once

#include "conformance/diagnosis/known_op.hpp"
#include "conformance/report/report.hpp"

namespace step5 {

struct Causes {
  std::vector<const Fault*> causes;     ///< any one of them will do; best first
  std::vector<const Fault*> on_top_of;  ///< milder or equal faults that are needed as well
  Variant supposed;                     ///< the best cause and those, in the forms that fitted
  std::vector<const Fault*> untried;  ///< without a cause: those that would read too long a history
};

/// The faults under which the witnesses pass. With `approximate` tolerance this finds a wrong
/// function in a port that also rounds differently.
Causes find_causes(const KnownOp& op, const Judgement& failure, oracle::Tolerance tolerance);

struct Explanation {
  Verdict verdict = Verdict::wrong;
  Judgement failure;  ///< only the failing rows that have this verdict
  Causes found;
  std::vector<Measurement> measured;
  std::vector<std::string> notes;
};

Explanation explain(const KnownOp& op, const Judgement& failure);

}  // namespace step5
