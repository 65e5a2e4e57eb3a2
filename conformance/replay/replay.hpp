// Recomputes taps with the oracle, from the nearest earlier values in the trace.
#pragma once

#include <memory>

#include "conformance/faults/catalogue.hpp"
#include "conformance/oracle/choice.hpp"
#include "conformance/replay/evidence.hpp"

namespace step5 {

/// One selection at one position.
struct ContestId {
  NodeId node;
  Index position;
  Index index;

  auto operator<=>(const ContestId&) const = default;  // NOLINT(modernize-use-nullptr)
};

using Overrides = std::map<ContestId, oracle::Chosen>;

/// What is supposed about the port. The default is a conformant one.
struct Scenario {
  const Variant* fault = nullptr;
  oracle::Tolerance tolerance = oracle::Tolerance::conformant;
  /// Allow for every close choice, even those that the trace could reveal.
  bool doubts_all_choices = false;
  /// Hidden choices that the port made otherwise.
  Overrides overrides;
};

/// Moves through the model once. Gaps in the trace are filled by the oracle, and a scenario applies
/// to those in the current layer and the one before; what is older has been let go.
class Replay {
 public:
  Replay(const Evidence& evidence, const Demand& targets, oracle::Projector projector = {});
  ~Replay();

  const Evidence& evidence() const { return evidence_; }

  /// Adds targets, in layers after those that have been asked about.
  void expect(const Demand& targets);

  /// Must be called for each target, in order, before it is asked about.
  void advance_to(NodeId node);
  bool is_open_to_scenarios(NodeId node) const { return node >= first_open_; }

  /// Whether supposing the fault can change the node's replay, given the gaps before it.
  bool is_touched(NodeId node, const Demand& gaps, const Variant& fault) const;

  /// How many rows to ask for at a time.
  Index block_rows(NodeId node) const;

  oracle::Recipe recipe(NodeId node, const Scenario& scenario) const;
  /// The node's rows before their last rounding.
  oracle::Estimates predict(NodeId node, const Positions& positions, const Scenario& scenario);
  /// What the node's op reads for those rows.
  std::vector<oracle::Estimates> inputs(NodeId node, const Positions& positions);
  /// For a choice: its contests at each position.
  std::vector<std::vector<oracle::Contest>> contests(NodeId node, const Positions& positions,
                                                     const Scenario& scenario);

 private:
  class Pass;

  void trim_baseline();

  const Evidence& evidence_;
  oracle::Projector projector_;
  Demand plan_;  // rows that later layers or positions will need
  NodeId first_open_ = 0;
  std::unique_ptr<Pass> baseline_;
};

}  // namespace step5
