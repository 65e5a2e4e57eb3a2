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
  oracle::Recipe recipe_with(const Variant& fault) const override {
    return replay_.recipe(node_, {&fault});
  }
  Positions with_inputs(const Positions& rows) const override {
    return evidence_.rows_with_inputs(node_, rows);
  }
  Witnesses witnesses_among(const Positions& failing) const override;
  Chance chance_of(const Variant& fault, const Witnesses& witnesses) const override;
  Judgement compare(const Positions& rows, const Variant* fault,
                    oracle::Tolerance tolerance) const override;

  Shape shape() const override { return evidence_.graph()[node_].row.shape; }
  Rows found(const Positions& rows) const override { return evidence_.tap(node_)->read(rows); }
  oracle::Estimates predict(const Positions& rows, const Variant* fault,
                            oracle::Tolerance tolerance) const override {
    return replay_.predict(node_, rows, {fault, tolerance});
  }
  std::vector<oracle::Estimates> inputs(const Positions& rows) const override {
    return replay_.inputs(node_, rows);
  }
  std::optional<Rows> experts(const Positions& rows) const override;

 private:
  Replay& replay_;
  const Evidence& evidence_;
  NodeId node_;
};

}  // namespace step5
