// Reruns of a gap, side by side, from the nearest earlier rows of the trace.
#pragma once

#include <set>

#include "conformance/noise/port_rows.hpp"

namespace step5::noise {

/// A factor on some of one op's input.
struct Gain {
  enum class Last { by_score, by_weight };

  NodeId node = 0;
  Index input = 0;
  Index period = 1;  ///< the columns from `first` to `end` of every so many are scaled
  Index first = 0;
  Index end = 1;
  std::optional<Index> expert;  ///< in place of columns: the slots that hold it
  float factor = 1;
  std::optional<Last> last;  ///< in place of columns: the slot of each row's least expert
};

/// What a port may do other than its profile says.
struct Edits {
  std::vector<const Variant*> faults;
  std::vector<Gain> gains;

  Edits with(const Edits& more) const;
};

/// Which candidates are chosen: 0 or 1 for each, contest after contest.
using Members = std::vector<std::uint8_t>;

/// What a rerun does where the trace does not tell which experts or regions were chosen.
enum class Role {
  base,     ///< chooses as the port seems to have
  noise,    ///< as the base, where the port can be followed; by its own scores elsewhere
  doubt,    ///< as the base, where the port can be followed; against it elsewhere, if it may
  smooth,   ///< as the base
  variant,  ///< as the base, unless its edits move the scores by more than noise
};

struct Rerun {
  Role role = Role::base;
  Manner manner;
  NodeId first = 0;  ///< earlier nodes are not edited
  Edits edits;

  /// One with a parent is the parent with `added` and `forced`, and holds only the rows that
  /// differ from the parent's. Its `edits` include the parent's.
  Rerun* parent = nullptr;
  Edits added;
  std::map<NodeId, std::map<Index, Members>> forced;

  std::map<NodeId, Value> values;
  Demand done;
  bool lacks_weight = false;  ///< it was given up, and has no result

  /// The logarithm of how much likelier the port's choices are under its scores than the base's.
  double evidence = 0;
  /// Where its winners are not the port's supposed choice, and the evidence of each such row.
  std::map<NodeId, std::map<Index, Members>> rival_choices;
  std::map<Index, double> rival_evidence;
  Index other_choices = 0;  ///< the rows in which its winners are not the base's
  /// If the target is a choice: by position, the candidates on which it differs from the port.
  std::map<Index, float> disagreements;

  Rerun child(const Edits& more);
  /// Drops these rows of the nodes from `node` on.
  void forget(NodeId node, const Positions& positions);
};

/// A rerun's scores in the rows where there is something to choose, and then what it chose.
struct Ballot {
  Rerun* rerun;
  const oracle::Recipe* recipe;
  Rows scores;
  Rows chosen;  ///< ids or a mask; with a parent, only the rows that differ from the parent's
};

using Chooser = std::function<void(NodeId, std::span<Ballot>)>;

/// The rows of a choice that may have more candidates than places.
Positions contested(const Config& config, const oracle::Recipe& recipe, Positions positions);

class Rerunner {
 public:
  Rerunner(const Evidence& evidence, Workbench& bench)
      : evidence_(evidence), bench_(bench), port_(evidence, bench_) {}

  const Evidence& evidence() const { return evidence_; }
  const Graph& graph() const { return evidence_.graph(); }
  Workbench& bench() { return bench_; }
  PortRows& port() { return port_; }

  struct Request {
    Rerun* rerun;
    Positions positions;
  };

  /// Computes the target in each rerun, and all that it needs. Throws MissingWeight only for one
  /// without a parent.
  void run(NodeId target, const std::vector<Request>& requests, const Chooser& choose);

  /// Rows that the rerun has computed, or its parent has.
  static Value result(const Rerun& rerun, NodeId node, const Positions& positions);
  /// The node's rows as later ops read them: the port's, where the trace has them.
  Value gather(const Rerun& rerun, NodeId node, const Positions& positions);
  /// The op with its inputs, ready to be taken. `recipe` must outlive it.
  Step step(const Rerun& rerun, NodeId node, const oracle::Recipe& recipe,
            const Positions& positions);
  oracle::Recipe recipe(const Rerun& rerun, NodeId node) const;

  /// The rows on the way to the target's that the trace lacks, or that cannot be used.
  Demand gaps_before(NodeId target, const Positions& positions);
  bool is_edited(const Edits& edits, NodeId node) const;

 private:
  class Pass;

  Positions needed(const oracle::Recipe& recipe, Index input, const Positions& positions) const;
  Rows slot_factors(const Rerun& rerun, const Gain& gain, const Value& weights);
  Value scaled(const Rerun& rerun, const Gain& gain, const Value& x);

  const Evidence& evidence_;
  Workbench& bench_;
  PortRows port_;
};

}  // namespace step5::noise
