// Turns each tap's judgement into a result, and each failure into a finding.
#pragma once

#include "conformance/profile/leeway.hpp"
#include "conformance/replay/causes.hpp"
#include "conformance/replay/coverage.hpp"

namespace step5 {

/// All that a check knows between two layers.
struct CheckProgress {
  NodeId next = 0;  ///< the targets before it are done
  Report report;
  std::vector<FaultTrial> trials;
  CauseFinder::Memory causes;
  bool saw_non_finite = false;
};

/// Taps must be given in the model's order.
class Checker {
 public:
  /// `targets` are those that will be judged, and not accepted as exact.
  Checker(const Evidence& evidence, const Demand& targets, const Profile& profile, Report& report);

  /// Adds such targets, in later layers.
  void expect(const Demand& targets) { replay_.expect(targets); }

  void accept_exact(NodeId node, const Positions& rows, bool with_coverage);
  void judge_tap(NodeId node, const Positions& rows, bool with_coverage);

  const Coverage& coverage() const { return coverage_; }

  CheckProgress progress(NodeId next) const;
  /// Before any tap is given.
  void resume(const CheckProgress& progress);

 private:
  TapResult result_for(NodeId node, const Positions& rows) const;
  bool try_leeway(NodeId node, const Positions& rows, Judgement& judgement);
  bool drop_inherited_non_finite(Judgement& judgement);
  bool is_imprecision(NodeId node, const Judgement& failure, bool across_gap);
  Judgement left_by(const Variant& cause, NodeId node, Judgement failure);
  Finding diagnose(NodeId node, const Judgement& failure);

  const Evidence& evidence_;
  std::vector<Leeway> leeway_;
  Replay replay_;
  CauseFinder causes_;
  Coverage coverage_;
  Report& report_;
  bool saw_non_finite_ = false;
};

}  // namespace step5
