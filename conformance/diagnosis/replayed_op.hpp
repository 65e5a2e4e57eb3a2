#pragma once

#include "conformance/diagnosis/known_inputs.hpp"

namespace step5 {

/// A tap of a trace. The replay must be at it.
class ReplayedOp : public KnownOp {
 public:
  ReplayedOp(Replay& replay, NodeId node)
      : replay_(replay), evidence_(replay.evidence()), node_(node) {}

  Tap tap() const override { return evidence_.graph()[node_].id.tap; }
  oracle::Recipe recipe() const override { return evidence_.graph()[node_].recipe; }
  Positions with_inputs(const Positions& rows) const override {
    return evidence_.rows_with_inputs(node_, rows);
  }
  Witnesses witnesses_among(const Positions& failing) const override;
  Chance chance_of(const Variant& fault, const Witnesses& witnesses) const override;
  Judgement compare(const Positions& rows, const Variant* fault,
                    oracle::Tolerance tolerance) const override;

 private:
  Replay& replay_;
  const Evidence& evidence_;
  NodeId node_;
};

}  // namespace step5
