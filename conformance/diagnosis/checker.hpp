// Turns each tap's judgement into a result, and each failure into a finding.
#pragma once

#include "conformance/diagnosis/coverage.hpp"
#include "conformance/profile/permitted.hpp"

namespace step5::fp32 {
class Machine;
}
namespace step5::noise {
class GapJudge;
class Workbench;
}  // namespace step5::noise

namespace step5 {

/// Always empty. Programs written for release 0.1 may name it.
struct CauseMemory {
  using Form = std::pair<const Fault*, const Variant*>;

  std::vector<Form> named;
  std::vector<Form> established;
  Index searches_across_gaps = 0;
};

/// All that a check knows between two layers.
struct CheckProgress {
  NodeId next = 0;  ///< the targets before it are done
  Report report;
  std::vector<FaultTrial> trials;
  CauseMemory causes;
  bool saw_non_finite = false;
};

/// Taps must be given in the model's order.
class Checker {
 public:
  /// `targets` are those that will be judged, and not accepted as exact. Gaps are rerun, and
  /// long products taken, on `machine`, or on the CPU if it is null.
  Checker(const Evidence& evidence, const Demand& targets, const Profile& profile, Report& report,
          std::shared_ptr<fp32::Machine> machine = nullptr);
  ~Checker();

  /// Adds such targets, in later layers.
  void expect(const Demand& targets);
  /// The layers of the whole check, of which this may be a shard. The default is all.
  void set_layers(Positions layers) { layers_ = std::move(layers); }

  void accept_exact(NodeId node, const Positions& rows, bool with_coverage);
  void judge_tap(NodeId node, const Positions& rows, bool with_coverage);

  const Coverage& coverage() const { return coverage_; }

  CheckProgress progress(NodeId next) const;
  /// Before any tap is given.
  void resume(const CheckProgress& progress);

 private:
  /// What one of the two judges made of its share of a tap's rows.
  struct Outcome {
    Tally tally;
    std::vector<Finding> findings;
    bool inherits_non_finite = false;
    std::optional<NoiseLevels> levels;
  };

  void enter_layer_of(NodeId node);
  Positions far_rows(NodeId node, const Positions& rows) const;
  bool is_first_of_its_kind(NodeId node) const;
  void judge_by_bounds(NodeId node, const Positions& rows, bool with_coverage, Outcome& outcome);
  void judge_by_noise(NodeId node, const Positions& rows, bool with_coverage, Outcome& outcome);
  void note_taken(PermittedVariant* taken);
  void warn_if_first(const Finding& finding, bool across_gap);
  TapResult result_for(NodeId node, const Positions& rows) const;
  bool drop_inherited_non_finite(Judgement& judgement);
  Finding diagnose(NodeId node, const Judgement& failure, const Variant* reading,
                   bool with_coverage);

  const Evidence& evidence_;
  std::vector<PermittedVariant> permitted_;
  std::unique_ptr<noise::Workbench> bench_;
  Index layer_ = -1;
  Replay replay_;
  Coverage coverage_;
  std::unique_ptr<noise::GapJudge> gaps_;
  std::optional<Positions> layers_;
  Report& report_;
  bool saw_non_finite_ = false;
};

}  // namespace step5
