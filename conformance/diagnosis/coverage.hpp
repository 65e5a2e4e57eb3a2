// What a trace that passed could not have shown.
#pragma once

#include "conformance/replay/judge.hpp"
#include "conformance/report/report.hpp"

namespace step5 {

/// A fault is ruled out only when replaying it against the trace has failed, or when its effect
/// across a gap was measured and stands out from the noise.
class Coverage {
 public:
  explicit Coverage(Replay& replay);

  /// For each target that passed, while the replay is at it.
  void add(NodeId node);
  /// The same, where only these rows were judged.
  void add(NodeId node, const Positions& judged, const Variant* reading = nullptr);
  /// For rows that passed against measured noise, and the faults that they would have shown. Any
  /// other that is among `idle` changes nothing in them.
  void add_across_gap(NodeId node, const Positions& rows,
                      const std::vector<const Fault*>& ruled_out,
                      const std::vector<const Fault*>& idle);
  /// Those that no gap has ruled out so far.
  std::vector<const Fault*> open_faults() const;
  /// Takes over the trials of a check that was stopped.
  void resume(const std::vector<FaultTrial>& earlier);

  std::vector<BlindSpot> blind_spots() const;
  const std::vector<FaultTrial>& trials() const { return trials_; }

 private:
  Replay& replay_;
  std::vector<FaultTrial> trials_;
};

}  // namespace step5
