#include "conformance/noise/limits.hpp"
#include "conformance/noise/study.hpp"

namespace step5::noise {
namespace {

// These bound the work. A row that they leave failing is tried in full by the second look.
constexpr Index swaps_in_a_round = 6;
constexpr Index fruitless_rounds = 2;
constexpr Index most_rounds = 12;
constexpr Index most_rounds_in_full = 64;

/// A flip that hides in the noise does no harm.
constexpr double worth_following = 1.2;

/// A swap is taken if it removes this share of the squared noise. Half of a swap that is right
/// removes as much as it adds.
constexpr double least_gain = 0.25;

struct Trail {
  double error;
  double noise;
  std::set<std::tuple<NodeId, Index, Index>> tried;
  Index fruitless = 0;

  std::vector<Swap> swaps;  ///< of this round
  std::vector<double> gains;
};

class Follower {
 public:
  explicit Follower(Study& study) : study_(study), choices_(study.choices()) {
    for (const RowMeasure& row : study.measures()) trails_[row.position] = {row.error, row.noise};
  }

  Positions run() {
    const Index rounds = study_.is_second_look() ? most_rounds_in_full : most_rounds;
    Positions changed;
    for (Index round = 0; round < rounds && choose_swaps(); ++round) {
      try_swaps();
      Positions moved;
      for (auto& [position, trail] : trails_) {
        if (take_best(position, trail)) moved.push_back(position);
      }
      rerun_base(moved);
      changed = united(changed, moved);
    }
    return changed;
  }

 private:
  bool choose_swaps() {
    std::erase_if(trails_, [&](const auto& entry) {
      const Trail& trail = entry.second;
      return trail.error <= worth_following * trail.noise ||
             (trail.fruitless >= fruitless_rounds && !study_.is_second_look());
    });
    for (auto& [position, trail] : trails_) {
      trail.swaps.clear();
      for (const Swap& swap : choices_.swaps(position)) {
        if (std::ssize(trail.swaps) == swaps_in_a_round) break;
        if (trail.tried.insert(swap.key()).second) trail.swaps.push_back(swap);
      }
      trail.gains.assign(trail.swaps.size(), 0);
    }
    std::erase_if(trails_, [](const auto& entry) { return entry.second.swaps.empty(); });
    return !trails_.empty();
  }

  /// Probe number i has the i-th swap of every row.
  void try_swaps() {
    const Index block_rows = ceil_div(study_.gap().block_rows(2), 2);
    std::vector<Rerun> probes;
    std::vector<Positions> rows;
    std::vector<Index> ranks;
    for (Index rank = 0; rank < swaps_in_a_round; ++rank) {
      for (const auto& [position, trail] : trails_) {
        if (rank >= std::ssize(trail.swaps)) continue;
        if (ranks.empty() || ranks.back() != rank || std::ssize(rows.back()) == block_rows) {
          probes.push_back(study_.family().base().child({}));
          rows.emplace_back();
          ranks.push_back(rank);
        }
        const Swap& swap = trail.swaps[rank];
        Members& members = probes.back().forced[swap.node][position];
        members = choices_.election(swap.node, position)->chosen;
        std::swap(members[swap.leaving], members[swap.joining]);
        rows.back().push_back(position);
      }
    }
    study_.run_children(probes, rows, [&](Index i, const Rerun& probe) {
      const std::vector<double> distances = study_.distances(probe, rows[i]);
      for (std::size_t row = 0; row < distances.size(); ++row) {
        Trail& trail = trails_.at(rows[i][row]);
        trail.gains[ranks[i]] = oracle::square(trail.error) - oracle::square(distances[row]);
      }
    });
  }

  /// The best swap, and those of the same choice that share no candidate and gain nearly as much.
  bool take_best(Index position, Trail& trail) {
    Positions order = position_range(0, std::ssize(trail.swaps));
    std::ranges::stable_sort(order, std::greater(), [&](Index i) { return trail.gains[i]; });
    const double best = trail.gains[order.front()];
    if (!(best > least_gain * oracle::square(trail.noise))) {
      ++trail.fruitless;
      return false;
    }
    const NodeId node = trail.swaps[order.front()].node;
    const Members& before = choices_.election(node, position)->chosen;
    Members members = before;
    for (const Index i : order) {
      const Swap& swap = trail.swaps[i];
      const bool is_free =
          swap.node == node && members[swap.leaving] == 1 && members[swap.joining] == 0;
      if (is_free && 2 * trail.gains[i] > best)
        std::swap(members[swap.leaving], members[swap.joining]);
    }
    // The probe held on to the other choices, so the base must too.
    for (const NodeId other : choices_.followed()) {
      const Election* election = choices_.election(other, position);
      if (election != nullptr)
        choices_.prefer(other, position, other == node ? members : election->chosen);
    }
    // What was of no use beside a wrong choice may be of use now.
    trail.tried.clear();
    trail.fruitless = 0;
    return true;
  }

  void rerun_base(const Positions& moved) {
    if (moved.empty()) return;
    Rerun& base = study_.family().base();
    base.forget(*choices_.followed().begin(), moved);
    study_.gap().rerunner.run(study_.gap().target, {{&base, moved}},
                              std::bind_front(&Choices::choose, &choices_));
    const std::vector<double> errors = study_.distances(base, moved);
    for (std::size_t row = 0; row < moved.size(); ++row) {
      Trail& trail = trails_.at(moved[row]);
      if (errors[row] >= trail.error) trail.fruitless = fruitless_rounds;
      trail.error = errors[row];
    }
  }

  Study& study_;
  Choices& choices_;
  std::map<Index, Trail> trails_;
};

}  // namespace

Positions follow_port(Study& study) {
  return study.choices().followed().empty() ? Positions() : Follower(study).run();
}

}  // namespace step5::noise
