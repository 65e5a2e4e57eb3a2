// Judges a tap across a gap, against the noise of correct reruns. docs/gaps.md explains how.
#pragma once

#include "conformance/noise/assessment.hpp"
#include "conformance/profile/permitted.hpp"
#include "conformance/report/report.hpp"

namespace step5::noise {

struct GapJudgement {
  Tally tally;
  std::optional<NoiseLevels> levels;
  /// Not finite rows aside.
  std::optional<Finding> finding;
  /// For the rows that are not finite, or no valid choice.
  std::optional<Finding> unusable;
  bool is_unrelated = false;
  PermittedVariant* permitted = nullptr;  ///< the one that was taken
  std::vector<const Fault*> ruled_out;
  std::vector<const Fault*> idle;  ///< they change nothing in the rows that were tried
};

class GapJudge {
 public:
  GapJudge(const Evidence& evidence, Workbench& bench)
      : rerunner_(evidence, bench), ancestry_(rerunner_) {}

  /// Adds targets, in layers after those that have been asked about.
  void expect(const Demand& targets) { ancestry_.expect(targets); }

  /// Targets must come in the model's order. `imprecisions` are to be ruled out if they can be.
  GapJudgement judge(NodeId target, const Positions& rows, std::vector<PermittedVariant>& permitted,
                     const std::vector<const Fault*>& imprecisions);

  /// Those of `faults` that would have changed the bits of rows that are exact.
  std::vector<const Fault*> ruled_out_by_bits(NodeId target, const Positions& rows,
                                              const std::vector<const Fault*>& faults);

 private:
  Gap open(NodeId target, const Positions& rows);

  Rerunner rerunner_;
  Ancestry ancestry_;
};

}  // namespace step5::noise
