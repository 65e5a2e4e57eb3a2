// The experts and regions that reruns choose, where the trace does not hold the port's.
#pragma once

#include "conformance/noise/rerunner.hpp"

namespace step5::noise {

/// One row of a choice: one contest for experts, and one for each group for regions.
struct Election {
  Index contests = 0;
  Index candidates = 0;              ///< in each contest
  std::vector<float> scores;         ///< the base's
  std::vector<float> smooth_scores;  ///< the smooth rerun's, if it has come here
  std::vector<float> allowances;     ///< how far noise can move each score
  std::vector<float>
      margins;      ///< for a zero from ReLU: its matches' distance from zero, in deviations
  Members winners;  ///< by the base's scores
  Members chosen;   ///< the nearest to the port's that noise allows
  float expected_flips = 0;

  /// The winners that are not chosen.
  Index flips() const;
};

/// A change of one chosen candidate for another. Both are numbered through all contests.
struct Swap {
  NodeId node;
  Index leaving;
  Index joining;
  float margin;     ///< as a share of what noise allows
  bool is_crowded;  ///< one of so many places that the noise includes its flips

  auto key() const { return std::tuple(node, leaving, joining); }
};

class Choices {
 public:
  /// `followed` are the choices that affect the target in their own row alone. `is_loose` allows
  /// for scores that the port keeps in BF16, or that it computes without FP8.
  Choices(std::set<NodeId> followed, bool is_loose)
      : followed_(std::move(followed)), is_loose_(is_loose) {}

  /// A Chooser. The base's ballot comes first, if there is one.
  void choose(NodeId node, std::span<Ballot> ballots);

  const std::set<NodeId>& followed() const { return followed_; }
  /// Null where there was nothing to choose.
  const Election* election(NodeId node, Index position) const;
  /// Those that noise allows in the row, likeliest first.
  std::vector<Swap> swaps(Index position) const;
  /// The base chooses these in the row from now on, as far as noise allows, and its own winners at
  /// the other followed nodes.
  void prefer(Index position, const std::map<NodeId, Members>& by_node);
  /// The same, for a choice that the trace holds.
  void expect(NodeId node, Index position, Members members);
  /// Prefers what was found in the row with more effort. Says whether that is another choice.
  bool adopt(const Choices& closer, Index position);
  /// How far the expected choice is out of order: 1 is the most that noise allows.
  float worst_inversion(NodeId node, Index position) const;

  void clear();

 private:
  using Place = std::pair<NodeId, Index>;
  class Counter;

  std::set<NodeId> followed_;
  bool is_loose_;
  std::optional<NodeId> expected_at_;
  std::map<Place, Election> elections_;
  std::map<Place, Members> preferred_;
};

/// A valid row of the trace's ids.
Members members_of(const oracle::Recipe& recipe, Index position, std::span<const float> ids);

}  // namespace step5::noise
