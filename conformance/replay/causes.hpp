// Names the catalogued faults that reproduce a port's values.
#pragma once

#include "conformance/replay/judge.hpp"

namespace step5 {

class CauseFinder {
 public:
  explicit CauseFinder(Replay& replay) : replay_(replay) {}

  struct Explanation {
    std::vector<const Fault*> causes;     ///< any one of them will do; best first
    std::vector<const Fault*> on_top_of;  ///< milder or equal faults that are needed as well
    Variant supposed;                     ///< the best cause and those, in the forms that fitted
    std::vector<const Fault*>
        untried;  ///< without a cause: those that would read too long a history
  };

  /// The faults under which a sample of the failing rows passes. With `approximate` tolerance this
  /// finds a wrong function in a port that also rounds differently.
  Explanation explain(NodeId node, const Judgement& failure, oracle::Tolerance tolerance);

  /// What earlier taps have shown, which steers the search at later ones.
  struct Memory {
    using Form = std::pair<const Fault*, const Variant*>;

    std::vector<Form> named;
    std::vector<Form> established;
    Index searches_across_gaps = 0;
  };

  Memory memory() const;
  void recall(const Memory& memory);

 private:
  struct Suspect {
    const Fault* fault;
    const Variant* variant;
    // How it fared.
    Index rows_left = 0;
    double error = 0;
  };

  /// The failing rows on which causes are tried.
  struct Witnesses {
    Positions rows;
    bool across_gap;
  };

  static Variant on_background(const Suspect& suspect, const std::vector<Suspect>& background);

  Witnesses witnesses_among(NodeId node, const Positions& failing) const;
  std::vector<Suspect> confirm(const std::vector<Suspect>& suspects, NodeId node,
                               const Judgement& failure, const Witnesses& witnesses,
                               oracle::Tolerance tolerance,
                               const std::vector<Suspect>& background = {});
  std::vector<Suspect> established_at(NodeId node, const Witnesses& witnesses) const;
  Explanation rank(std::vector<Suspect> confirmed, const std::vector<Suspect>& background = {});

  Replay& replay_;
  std::vector<Suspect> named_before_;
  std::vector<Suspect> established_;  // each fault that was a finding's best cause
  Index searches_across_gaps_ = 0;
};

}  // namespace step5
