// A greedy search, row by row, for the close choices that the port made otherwise.
#include "conformance/noise/limits.hpp"
#include "conformance/noise/study.hpp"

namespace step5::noise {
namespace {

// These bound the work. A row that they leave failing is tried in full by the second look.
constexpr Index swaps_in_a_round = 6;
constexpr Index fruitless_rounds = 2;
constexpr Index most_rounds = 12;
constexpr Index most_rounds_in_full = 64;
constexpr std::size_t most_detours = 6;

/// A flip that hides in the noise does no harm.
constexpr double worth_following = 1.2;

/// A swap is taken if it removes this share of the squared noise. Half of a swap that is right
/// removes as much as it adds.
constexpr double least_gain = 0.25;

/// What the base prefers in one row.
using Path = std::map<NodeId, Members>;

struct Trail {
  double error = 0;
  double noise = 0;
  Path path;
  double best_error = 0;
  Path best_path;
  std::set<Path> visited;
  /// A flip of regions may help only together with the flip of experts that it brings about. These
  /// are taken, whatever they gain, when nothing else is left.
  std::vector<Path> detours;

  std::set<std::tuple<NodeId, Index, Index>> tried;
  Index fruitless = 0;
  std::vector<Swap> swaps;  ///< of this round
  std::vector<double> gains;

  bool is_near() const { return best_error <= worth_following * noise; }
};

class Follower {
 public:
  explicit Follower(Study& study) : study_(study), choices_(study.choices()) {
    for (const RowMeasure& row : study.measures()) {
      Trail& trail =
          trails_[row.position] = {.error = row.error, .noise = row.noise, .best_error = row.error};
      if (study.is_second_look()) trail.detours = detours_in(row.position);
    }
  }

  Positions run() {
    const Index rounds = study_.is_second_look() ? most_rounds_in_full : most_rounds;
    for (Index round = 0; round < rounds && choose_swaps(); ++round) {
      const double before = median_ratio();
      try_swaps();
      move_rows([&](Index position, Trail& trail) { return next_path(position, trail); });
      // Flips are not what is wrong with a tap whose rows are mostly far off, and stay so.
      if (!study_.is_second_look() && median_ratio() > std::max(limits::size(1), 0.75 * before))
        break;
    }
    move_rows([](Index /*position*/, const Trail& trail) {
      return trail.path != trail.best_path ? std::optional(trail.best_path) : std::nullopt;
    });
    return changed_;
  }

 private:
  double median_ratio() const {
    std::vector<double> ratios;
    for (const auto& [position, trail] : trails_) ratios.push_back(trail.best_error / trail.noise);
    return quantile(ratios, 0.5);
  }

  Members swapped(Index position, const Swap& swap) const {
    Members members = choices_.election(swap.node, position)->chosen;
    std::swap(members[swap.leaving], members[swap.joining]);
    return members;
  }

  /// Likeliest last.
  std::vector<Path> detours_in(Index position) const {
    std::vector<Path> paths;
    for (const Swap& swap : choices_.swaps(position)) {
      if (swap.is_crowded || swap.node == *choices_.followed().rbegin()) continue;
      paths.insert(paths.begin(), {{swap.node, swapped(position, swap)}});
      if (paths.size() == most_detours) break;
    }
    return paths;
  }

  /// Says whether any row has something left to try.
  bool choose_swaps() {
    bool has_work = false;
    for (auto& [position, trail] : trails_) {
      trail.swaps.clear();
      const bool is_given_up = trail.fruitless >= fruitless_rounds && !study_.is_second_look();
      if (trail.is_near() || is_given_up) continue;
      for (const Swap& swap : choices_.swaps(position)) {
        if (std::ssize(trail.swaps) == swaps_in_a_round) break;
        if (trail.tried.insert(swap.key()).second) trail.swaps.push_back(swap);
      }
      if (trail.swaps.empty()) trail.fruitless = fruitless_rounds;
      trail.gains.assign(trail.swaps.size(), 0);
      has_work |= !trail.swaps.empty() || !trail.detours.empty();
    }
    return has_work;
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
        probes.back().forced[swap.node][position] = swapped(position, swap);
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

  std::optional<Path> next_path(Index position, Trail& trail) const {
    if (trail.swaps.empty()) {
      if (trail.detours.empty() || trail.is_near()) return {};
      Path detour = std::move(trail.detours.back());
      trail.detours.pop_back();
      return detour;
    }
    std::optional<Path> path = with_best_swaps(position, trail);
    if (path && !trail.visited.contains(*path)) return path;
    ++trail.fruitless;
    return {};
  }

  /// The best one, and those of the same choice that gain nearly as much from another part of the
  /// error.
  std::optional<Path> with_best_swaps(Index position, const Trail& trail) const {
    Positions order = position_range(0, std::ssize(trail.swaps));
    std::ranges::stable_sort(order, std::greater(), [&](Index i) { return trail.gains[i]; });
    const double best = trail.gains[order.front()];
    if (!(best > least_gain * oracle::square(trail.noise))) return {};
    const NodeId node = trail.swaps[order.front()].node;
    Path path = trail.path;
    Members& members = path[node] = choices_.election(node, position)->chosen;
    double left = oracle::square(trail.error);
    for (const Index i : order) {
      const Swap& swap = trail.swaps[i];
      const bool is_free =
          swap.node == node && members[swap.leaving] == 1 && members[swap.joining] == 0;
      if (!is_free || 2 * trail.gains[i] <= best || trail.gains[i] > left) continue;
      std::swap(members[swap.leaving], members[swap.joining]);
      left -= trail.gains[i];
    }
    return path;
  }

  Path chosen_in(Index position) const {
    Path path;
    for (const NodeId node : choices_.followed()) {
      if (const Election* held = choices_.election(node, position)) path[node] = held->chosen;
    }
    return path;
  }

  /// A swap of regions may have helped only by the flip of experts that it brought about. With that
  /// flip kept, the swap can be taken back.
  void keep_knock_on_flips(Index position, const Path& before, Path& path) {
    for (const auto& [node, members] : chosen_in(position)) {
      if (members != before.at(node)) path.try_emplace(node, members);
    }
    choices_.prefer(position, path);
  }

  /// Reruns the base in the rows for which `path_of` gives a path.
  template <class PathOf>
  void move_rows(PathOf path_of) {
    Positions moved;
    std::vector<Path> before;
    for (auto& [position, trail] : trails_) {
      const std::optional<Path> path = path_of(position, trail);
      if (!path) continue;
      trail.visited.insert(trail.path = *path);
      before.push_back(chosen_in(position));
      choices_.prefer(position, *path);
      moved.push_back(position);
    }
    if (moved.empty()) return;
    changed_ = united(changed_, moved);

    Rerun& base = study_.family().base();
    base.forget(*choices_.followed().begin(), moved);
    study_.gap().rerunner.run(study_.gap().target, {{&base, moved}},
                              std::bind_front(&Choices::choose, &choices_));
    const std::vector<double> errors = study_.distances(base, moved);
    for (std::size_t row = 0; row < moved.size(); ++row) {
      Trail& trail = trails_.at(moved[row]);
      // What was of no use beside a wrong choice may be of use now.
      trail.tried.clear();
      trail.fruitless = errors[row] < trail.error ? 0 : fruitless_rounds;
      if (errors[row] < trail.error) keep_knock_on_flips(moved[row], before[row], trail.path);
      trail.error = errors[row];
      if (trail.error >= trail.best_error) continue;
      trail.best_error = trail.error;
      trail.best_path = trail.path;
    }
  }

  Study& study_;
  Choices& choices_;
  std::map<Index, Trail> trails_;
  Positions changed_;
};

}  // namespace

Positions follow_port(Study& study) {
  return study.choices().followed().empty() ? Positions() : Follower(study).run();
}

}  // namespace step5::noise
