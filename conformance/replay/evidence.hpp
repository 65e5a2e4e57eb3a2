// A trace, seen node by node.
#pragma once

#include "conformance/faults/catalogue.hpp"
#include "conformance/oracle/uncertain.hpp"
#include "golden/trace.hpp"

namespace step5 {

class Evidence {
 public:
  /// Both must outlive this object.
  Evidence(const Graph& graph, const Trace& trace);

  const Graph& graph() const { return graph_; }
  const Trace& trace() const { return trace_; }
  /// Null when the trace has no row of the node.
  const TraceTap* tap(NodeId node) const { return taps_[node]; }
  const Positions& known(NodeId node) const;
  /// The known rows that can be replayed with the weights at hand.
  Positions checkable(NodeId node) const;
  void set_unchecked(Demand rows) { unchecked_ = std::move(rows); }

  /// The port's rows as inputs of the oracle. Rows that are not finite, or not a valid choice, are
  /// left out. A value stored in a narrower type than the tap's stands for an interval.
  oracle::Estimates usable_rows(NodeId node, const Positions& positions) const;

  template <class Element>
  Table<Element> tokens_at(const Positions& positions) const {
    const Rows given = trace_.inputs_at(positions);
    Table<Element> rows(positions, given.width());
    std::ranges::copy(given.values(), rows.values().begin());
    return rows;
  }

  /// The rows that the trace lacks on the way to these rows of `target`.
  Demand gaps_before(NodeId target, const Positions& positions) const;
  Demand gaps_before(const Demand& targets) const;

  /// Those of the node's rows whose every input is in the trace. The embedding counts as such,
  /// since it follows exactly from the tokens, and so does a move of rows that are there.
  Positions rows_with_inputs(NodeId node, Positions rows) const;
  Positions rows_with_inputs(NodeId node) const { return rows_with_inputs(node, checkable(node)); }

  /// The node's recipe with the fault. Empty if that leaves the node alone, or makes it read a
  /// residual from further back that the trace lacks: that would take a run of the whole model.
  std::optional<oracle::Recipe> supposing(const Variant& fault, NodeId node) const;

  /// Whether the fault keeps more of the node's precision than the trace stored. The port's rows
  /// are then not what its later ops read.
  bool outruns_storage(NodeId node, const Variant& fault) const;

  /// Whether the trace holds a tap through which the whole effect of a hidden choice passes. The
  /// port's choice can then be worked out, and need not be allowed for.
  bool reveals_choice(NodeId choice, Index position) const;

 private:
  const Graph& graph_;
  const Trace& trace_;
  std::vector<const TraceTap*> taps_;
  Demand unchecked_;
};

}  // namespace step5
