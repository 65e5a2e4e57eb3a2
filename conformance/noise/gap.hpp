// What lies between a tap and the rows of the trace that it can be computed from.
#pragma once

#include <deque>

#include "conformance/noise/choices.hpp"

namespace step5::noise {

/// Whether the rows lie beyond what derived bounds judge sharply: behind a choice or a shift of
/// positions that the trace does not hold, or behind one long sum that feeds another.
bool is_far(const Evidence& evidence, NodeId target, const Positions& rows);

/// Reruns that belong together: the base, its noise, and perhaps its doubt, in that order.
class Family {
 public:
  Family(NodeId first, const Edits& edits, Manner noisy, Index noise_reruns, bool has_doubt);

  Rerun& base() { return all_.front(); }
  Rerun& noise(Index i) { return all_[1 + i]; }
  Index noise_reruns() const { return noise_reruns_; }
  /// Null if there is none.
  Rerun* doubt() { return all_.back().role == Role::doubt ? &all_.back() : nullptr; }
  std::deque<Rerun>& all() { return all_; }

  void run(Rerunner& rerunner, NodeId target, const Positions& rows, Choices& choices);
  void keep_only(const std::function<bool(NodeId)>& is_kept);

 private:
  std::deque<Rerun> all_;
  Index noise_reruns_;
};

/// The rows of the residual that the trace lacks, carried from layer to layer with their noise.
class Ancestry {
 public:
  static constexpr Index noise_reruns = 4;

  explicit Ancestry(Rerunner& rerunner);

  /// Adds targets, in layers after those that have been asked about.
  void expect(const Demand& targets);
  /// Computes what the targets need of the layers before this node's.
  void advance_to(NodeId first);
  /// Starts the rerun from what its counterpart here has.
  void hand_down(Rerun& rerun, Index noise_number = 0);

 private:
  Rerunner& rerunner_;
  Demand plan_;
  Family family_;
};

struct Gap {
  Gap(Rerunner& its_rerunner, Ancestry& its_ancestry, NodeId its_target, const Positions& rows);

  Rerunner& rerunner;
  Ancestry& ancestry;
  NodeId target;
  /// Faults are supposed, and choices followed, from here on.
  NodeId first;
  /// The nodes that are computed from `first` on, the target among them.
  std::set<NodeId> nodes;
  /// The choices among them that reach the target in their own row alone.
  std::set<NodeId> followed;
  bool reaches_back = false;     ///< before `first`
  bool has_doubt = false;        ///< some other choice is not in the trace
  std::optional<NodeId> origin;  ///< the residual that the target only carries along

  /// What one rerun holds for each row of the target, and for the rows that those look back on.
  Index row_bytes = 0;
  Index history_bytes = 0;

  bool is_touched_by(const Edits& edits) const;
  /// The rows that so many reruns can hold at one time.
  Index block_rows(Index reruns) const;
};

}  // namespace step5::noise
