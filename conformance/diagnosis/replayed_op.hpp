#pragma once

#include "conformance/diagnosis/known_inputs.hpp"

namespace step5 {

/// A tap of a trace. The replay must be at it.
class ReplayedOp : public KnownOp {
 public:
  /// `reading` is what the port is permitted and taken to do; null for the profile as it stands.
  ReplayedOp(Replay& replay, NodeId node, const Variant* reading = nullptr)
      : replay_(replay), evidence_(replay.evidence()), node_(node), reading_(reading) {}

  Tap tap() const override { return evidence_.graph()[node_].id.tap; }
  oracle::Recipe recipe() const override { return replay_.recipe(node_, {reading_}); }
  oracle::Recipe recipe_with(const Variant& fault) const override;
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
                            oracle::Tolerance tolerance) const override;
  std::vector<oracle::Estimates> inputs(const Positions& rows) const override {
    return replay_.inputs(node_, rows);
  }
  std::optional<Rows> experts(const Positions& rows) const override;

 private:
  /// The reading and the fault, which may be null, as one.
  std::optional<Variant> supposing(const Variant* fault) const;

  Replay& replay_;
  const Evidence& evidence_;
  NodeId node_;
  const Variant* reading_;
};

}  // namespace step5
