#include "conformance/diagnosis/checker.hpp"
#include "conformance/diagnosis/replayed_op.hpp"
#include "conformance/replay/judge.hpp"

namespace step5 {

class CauseFinder {
 public:
  using Explanation = Causes;
  using Memory = CauseMemory;

  explicit CauseFinder(Replay& replay) : replay_(replay) {}

  Explanation explain(NodeId node, const Judgement& failure, oracle::Tolerance tolerance) {
    return find_causes(ReplayedOp(replay_, node), failure, tolerance);
  }

  // A search depends on its own tap alone.
  Memory memory() const { return {}; }
  void recall(const Memory& /*memory*/) {}

 private:
  Replay& replay_;
};

}  // namespace step5
