// The class and the cause of a failure in an op whose inputs are known, exactly or within bounds.
// It depends on that op alone. Gaps that are too long for bounds go to noise/diagnosis.hpp.
#pragma once

#include "conformance/replay/judge.hpp"
#include "conformance/report/report.hpp"

namespace step5 {

/// A tap of a trace, or one kernel's output.
class KnownOp {
 public:
  /// The rows on which causes are tried.
  struct Witnesses {
    Positions screened;  ///< a few failing ones, to be tried first; may be empty
    Positions failing;
    Positions all;  ///< those, and some that pass
    bool across_gap = false;
  };

  enum class Chance { none, worth_trying, too_costly };

  virtual ~KnownOp() = default;

  virtual Tap tap() const = 0;
  /// Of the op that makes the tap.
  virtual oracle::Recipe recipe() const = 0;
  /// Those of the rows whose inputs are all given.
  virtual Positions with_inputs(const Positions& rows) const = 0;
  virtual Witnesses witnesses_among(const Positions& failing) const = 0;
  virtual Chance chance_of(const Variant& fault, const Witnesses& witnesses) const = 0;
  /// `fault` may be null. The result has at least these rows.
  virtual Judgement compare(const Positions& rows, const Variant* fault,
                            oracle::Tolerance tolerance) const = 0;
};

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
