// What a trace that passed could not have shown.
#pragma once

#include "conformance/replay/judge.hpp"
#include "conformance/report/report.hpp"

namespace step5 {

/// A fault is ruled out only when replaying it against the trace has failed. That is tried wherever
/// an op's inputs and output are both in the trace.
class Coverage {
 public:
  explicit Coverage(Replay& replay) : replay_(replay) {}

  /// For each target that passed, while the replay is at it.
  void add(NodeId node);

  std::vector<BlindSpot> blind_spots() const;

 private:
  struct Progress {
    bool ruled_out = false;
    Index tries = 0;
    bool behind_gap = false;
    bool lacks_weight = false;
  };

  Replay& replay_;
  std::map<const Fault*, Progress> progress_;
};

}  // namespace step5
