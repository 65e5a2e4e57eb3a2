#include "conformance/noise/choices.hpp"

#include <numbers>

#include "conformance/noise/limits.hpp"
#include "conformance/noise/rules.hpp"
#include "conformance/oracle/choice.hpp"
#include "ref_cpu/base/parallel.hpp"

namespace step5::noise {
namespace {

/// With more places than this, one flip is a small part of a selection, and there are too many to
/// follow them all. The noise then includes them, and only those that stand out are followed.
constexpr Index most_places_followed = 32;

/// The scores, each moved as far as noise allows toward `members`, or away from them.
std::vector<float> leaning(std::vector<float> scores, const Election& election,
                           const Members& members, float sign = 1) {
  for (std::size_t i = 0; i < scores.size(); ++i) {
    scores[i] += (members[i] != 0 ? sign : -sign) * election.allowances[i];
  }
  return scores;
}

Index count_left_out(std::span<const std::uint8_t> members, std::span<const std::uint8_t> from) {
  return std::transform_reduce(members.begin(), members.end(), from.begin(), Index{0}, std::plus(),
                               std::greater());
}

/// Noise must lift one of the zeros off zero, and to the right side.
double chance_of_broken_tie(std::span<const float> margins) {
  double chance = 0;
  for (const float margin : margins) {
    if (margin > 0) chance += 0.5 / (1 + std::exp(limits::logistic_slope * margin));
  }
  return chance > 0 ? std::min(chance, 0.5) : 0.5;
}

/// Of the choice that the port seems to have made, if its scores were these plus noise. The
/// logistic curve is close to the normal one, and has longer tails.
double log_chance(const Election& election, Index contest, const std::vector<float>& scores,
                  const Members& winners) {
  Index weakest = -1;
  Index strongest = -1;
  for (Index i = contest * election.candidates; i < (contest + 1) * election.candidates; ++i) {
    if (election.chosen[i] != 0 && (weakest < 0 || scores[i] < scores[weakest])) weakest = i;
    if (election.chosen[i] == 0 && (strongest < 0 || scores[i] > scores[strongest])) strongest = i;
  }
  if (weakest < 0 || strongest < 0) return 0;
  if (scores[weakest] == 0 && scores[strongest] == 0) {
    const auto of = [&](const auto& all) {
      return part(std::span(all), contest, election.candidates);
    };
    const double broken = chance_of_broken_tie(of(election.margins));
    return std::log(std::ranges::equal(of(winners), of(election.chosen)) ? 1 - broken : broken);
  }
  const double deviation =
      std::hypot(election.allowances[weakest], election.allowances[strongest]) /
      limits::score_deviations;
  const double lead = limits::logistic_slope * (scores[weakest] - scores[strongest]) / deviation;
  return std::isnan(lead) ? 0 : -std::log1p(std::exp(std::min(-lead, 100.0)));
}

double mean_square_distance(const std::vector<float>& a, const std::vector<float>& b) {
  double total = 0;
  for (std::size_t i = 0; i < a.size(); ++i) total += oracle::square(a[i] - b[i]);
  return total / static_cast<double>(a.size());
}

}  // namespace

Index Election::flips() const { return count_left_out(winners, chosen); }

/// The ballots of one node.
class Choices::Counter {
 public:
  Counter(Choices& owner, NodeId node, std::span<Ballot> ballots)
      : owner_(owner), node_(node), ballots_(ballots) {}

  void count(Ballot& ballot) {
    const Rules rules(*ballot.recipe);
    const Positions& positions = ballot.scores.positions();
    std::vector<Election*> elections;
    for (const Index position : positions) {
      if (ballot.rerun->role == Role::base) owner_.elections_[{node_, position}];
      const auto found = owner_.elections_.find({node_, position});
      elections.push_back(found != owner_.elections_.end() ? &found->second : nullptr);
    }
    std::vector<Vote> votes(positions.size());
    parallel_for(std::ssize(positions), [&](Index row) {
      votes[row] = vote(*ballot.rerun, rules, positions[row], ballot.scores[row], elections[row]);
    });

    Positions kept;
    for (std::size_t row = 0; row < positions.size(); ++row) {
      Rerun& rerun = *ballot.rerun;
      rerun.evidence += votes[row].evidence;
      if (!votes[row].rival.empty()) {
        rerun.rival_choices[node_][positions[row]] = std::move(votes[row].rival);
        rerun.rival_evidence[positions[row]] += votes[row].evidence;
      }
      rerun.other_choices += votes[row].differs ? 1 : 0;
      if (owner_.expected_at_ == node_)
        rerun.disagreements[positions[row]] = votes[row].disagreement;
      const bool is_parents =
          elections[row] != nullptr && votes[row].members == elections[row]->chosen;
      if (rerun.parent == nullptr || !is_parents) kept.push_back(positions[row]);
    }
    ballot.chosen = Rows(kept, oracle::choice_width(*ballot.recipe));
    for (std::size_t row = 0; row < positions.size(); ++row) {
      if (!ballot.chosen.contains(positions[row])) continue;
      rules.write(votes[row].members, positions[row], ballot.chosen.at(positions[row]));
    }
  }

 private:
  struct Vote {
    Members members;
    float disagreement = 0;
    double evidence = 0;
    bool differs = false;
    Members rival;
  };

  Vote vote(const Rerun& rerun, const Rules& rules, Index position, std::span<const float> row,
            Election* election) const {
    const std::vector<float> inputs = rules.inputs(row, position);
    std::vector<float> scores = rules.scores(inputs);
    if (election == nullptr) return {rules.winners(scores)};
    const bool is_followed = owner_.followed_.contains(node_);
    switch (rerun.role) {
      case Role::base:
        hold(*election, rules, position, row);
        return {election->chosen, disagreement(election->winners, position)};
      case Role::noise: {
        const bool is_few = rules.is_routing() || rules.places() <= most_places_followed;
        return {is_followed && is_few
                    ? election->chosen
                    : rules.winners(rules.with_ties_broken(scores, rerun.manner.seed))};
      }
      case Role::doubt:
        return {is_followed ? election->chosen
                            : rules.winners(leaning(scores, *election, election->chosen, -1))};
      case Role::smooth:
        election->smooth_scores = scores;
        return {election->chosen};
      default:
        return vote_as_variant(rerun, rules, position, std::move(scores), *election);
    }
  }

  void hold(Election& election, const Rules& rules, Index position,
            std::span<const float> row) const {
    const std::vector<float> inputs = rules.inputs(row, position);
    election.contests = rules.contests();
    election.candidates = rules.candidates(position);
    election.scores = rules.scores(inputs);
    election.winners = rules.winners(election.scores);
    if (ballots_.size() > 1 || election.allowances.empty()) {
      measure_noise(election, rules, position, inputs, rules.margins(row, position));
    }
    election.chosen = as_base_would(rules, position, election.scores, election);
  }

  Members as_base_would(const Rules& rules, Index position, const std::vector<float>& scores,
                        const Election& election) const {
    const auto preferred = owner_.preferred_.find({node_, position});
    if (preferred == owner_.preferred_.end()) return rules.winners(scores);
    return rules.winners(leaning(scores, election, preferred->second));
  }

  void measure_noise(Election& election, const Rules& rules, Index position,
                     const std::vector<float>& inputs, const std::vector<float>& margins) const {
    double variance = 0;
    double doubt = 0;
    Index flips = 0;
    Index reruns = 0;
    std::vector<float> furthest(inputs.size());
    for (const Ballot& other : ballots_) {
      const Role role = other.rerun->role;
      if ((role != Role::noise && role != Role::doubt) || !other.scores.contains(position))
        continue;
      const std::vector<float> theirs = rules.inputs(other.scores.at(position), position);
      (role == Role::doubt ? doubt : variance) += mean_square_distance(inputs, theirs);
      if (role == Role::doubt) continue;
      flips += count_left_out(
          election.winners,
          rules.winners(rules.with_ties_broken(rules.scores(theirs), other.rerun->manner.seed)));
      ++reruns;
      for (std::size_t i = 0; i < inputs.size(); ++i) {
        furthest[i] = std::max(furthest[i], std::abs(theirs[i] - inputs[i]));
      }
    }
    const auto count = static_cast<float>(std::max<Index>(reruns, 1));
    election.expected_flips = static_cast<float>(flips) / count;

    const float mean =
        std::reduce(inputs.begin(), inputs.end()) / static_cast<float>(inputs.size());
    const double spread = mean_square_distance(inputs, std::vector(inputs.size(), mean));
    // Leaving out E4M3's rounding of query and summary moves a score by 2^−4 of their spread.
    const float least =
        owner_.is_loose_ && !rules.is_routing() ? 0x1p-4F : limits::least_score_noise;
    const auto deviation = static_cast<float>(std::sqrt(std::max(
        {variance / count, oracle::square(limits::doubt_share) * doubt, least * least * spread})));
    // Scores are FP32 numbers, or in a loose port BF16, rounded twice.
    const fp32::Rounding type = rounding_of(owner_.is_loose_ ? oracle::bf16 : oracle::f32);
    election.allowances.resize(inputs.size());
    election.margins.resize(inputs.size());
    for (Index i = 0; i < std::ssize(inputs); ++i) {
      const float score = election.scores[i];
      // About half of the heads add their noise to a score.
      election.margins[i] = margins[i] / (std::numbers::sqrt2_v<float> * deviation);
      if (election.margins[i] > limits::firm_zero_deviations(reruns) && furthest[i] == 0 &&
          !rules.has_free_ties())
        continue;
      const float reach =
          std::max(limits::score_deviations * deviation, limits::beyond_furthest * furthest[i]);
      election.allowances[i] =
          std::max(election.allowances[i], reach * rules.slope(i, score) + type.step(score));
    }
  }

  Vote vote_as_variant(const Rerun& rerun, const Rules& rules, Index position,
                       std::vector<float> scores, const Election& election) const {
    if (const auto forced = rerun.forced.find(node_); forced != rerun.forced.end()) {
      if (forced->second.contains(position)) return {forced->second.at(position)};
    }
    if (!rerun.forced.empty()) return {as_base_would(rules, position, scores, election)};
    // Only the edit's effect counts, and not that of leaving the roundings out.
    for (std::size_t i = 0; rerun.manner.is_smooth && i < election.smooth_scores.size(); ++i) {
      scores[i] = election.scores[i] + (scores[i] - election.smooth_scores[i]);
    }
    const Members own = rules.winners(scores);
    Vote vote{rules.winners(leaning(scores, election, election.chosen)),
              disagreement(own, position)};
    const bool is_seen = owner_.followed_.contains(node_) &&
                         (rules.is_routing() || rules.places() <= most_places_followed);
    for (Index contest = 0;
         (is_seen || owner_.expected_at_ == node_) && contest < election.contests; ++contest) {
      const double ratio = log_chance(election, contest, scores, own) -
                           log_chance(election, contest, election.scores, election.winners);
      vote.evidence += std::clamp(ratio, -limits::most_of_one_contest, limits::most_of_one_contest);
    }
    if (is_seen && own != election.chosen) vote.rival = own;
    vote.differs = own != election.winners;
    return vote;
  }

  float disagreement(const Members& own, Index position) const {
    if (owner_.expected_at_ != node_) return 0;
    const auto found = owner_.preferred_.find({node_, position});
    if (found == owner_.preferred_.end()) return 0;
    return static_cast<float>(count_left_out(own, found->second) +
                              count_left_out(found->second, own));
  }

  Choices& owner_;
  NodeId node_;
  std::span<Ballot> ballots_;
};

void Choices::choose(NodeId node, std::span<Ballot> ballots) {
  Counter counter(*this, node, ballots);
  for (Ballot& ballot : ballots) counter.count(ballot);
}

const Election* Choices::election(NodeId node, Index position) const {
  const auto found = elections_.find({node, position});
  return found != elections_.end() ? &found->second : nullptr;
}

std::vector<Swap> Choices::swaps(Index position) const {
  std::vector<Swap> found;
  for (const NodeId node : followed_) {
    const Election* held = election(node, position);
    for (Index contest = 0; held != nullptr && contest < held->contests; ++contest) {
      const std::vector<float>& s = held->scores;
      const std::vector<float>& a = held->allowances;
      Positions members;
      Positions others;
      for (Index i = contest * held->candidates; i < (contest + 1) * held->candidates; ++i) {
        (held->chosen[i] != 0 ? members : others).push_back(i);
      }
      if (members.empty() || others.empty()) continue;
      const Index weakest = std::ranges::min(members, {}, [&](Index i) { return s[i] - a[i]; });
      const Index strongest = std::ranges::max(others, {}, [&](Index j) { return s[j] + a[j]; });
      std::erase_if(members, [&](Index i) { return s[i] - a[i] > s[strongest] + a[strongest]; });
      std::erase_if(others, [&](Index j) { return s[j] + a[j] < s[weakest] - a[weakest]; });
      // Among many, a flip that stands out is one candidate's doing, and any partner shows it.
      const bool is_crowded =
          held->candidates - std::ssize(others) > most_places_followed && held->contests > 1;
      for (const Index i : members) {
        for (const Index j : others) {
          const float margin = (s[i] - s[j]) / (a[i] + a[j]);
          if (margin < 1 && (!is_crowded || i == weakest || j == strongest)) {
            found.push_back({node, i, j, margin, is_crowded});
          }
        }
      }
    }
  }
  std::ranges::stable_sort(found, {}, &Swap::margin);
  return found;
}

void Choices::prefer(Index position, const std::map<NodeId, Members>& by_node) {
  for (const NodeId node : followed_) preferred_.erase({node, position});
  for (const auto& [node, members] : by_node) preferred_[{node, position}] = members;
}

bool Choices::adopt(const Choices& closer, Index position) {
  bool differs = false;
  for (const NodeId node : followed_) {
    const Election* theirs = closer.election(node, position);
    if (theirs == nullptr) continue;
    Election& ours = elections_.at({node, position});
    differs |= ours.chosen != theirs->chosen;
    ours.allowances = theirs->allowances;
    preferred_[{node, position}] = theirs->chosen;
  }
  return differs;
}

void Choices::expect(NodeId node, Index position, Members members) {
  expected_at_ = node;
  preferred_[{node, position}] = std::move(members);
}

float Choices::worst_inversion(NodeId node, Index position) const {
  const Election& held = elections_.at({node, position});
  const Members& members = preferred_.at({node, position});
  float worst = 0;
  for (Index first = 0; first < std::ssize(members); first += held.candidates) {
    Positions joined;
    Positions left;
    for (Index i = first; i < first + held.candidates; ++i) {
      if (members[i] != held.winners[i]) (members[i] != 0 ? joined : left).push_back(i);
    }
    for (const Index i : left) {
      for (const Index j : joined) {
        worst = maximum(
            worst, (held.scores[i] - held.scores[j]) / (held.allowances[i] + held.allowances[j]));
      }
    }
  }
  return worst;
}

void Choices::clear() {
  elections_.clear();
  preferred_.clear();
}

Members members_of(const oracle::Recipe& recipe, Index position, std::span<const float> ids) {
  const auto* regions = std::get_if<oracle::ops::SelectRegions>(&recipe.op);
  const Index candidates =
      regions != nullptr
          ? position / regions->indexer.region
          : std::get<oracle::ops::TopExperts>(recipe.op).scoring.bias.spec.elements();
  const auto sets =
      oracle::read_choice(recipe, position, ids).value_or(std::vector<oracle::Chosen>());
  Members members(sets.size() * candidates);
  for (Index contest = 0; contest < std::ssize(sets); ++contest) {
    for (const Index id : sets[contest]) members[contest * candidates + id] = 1;
  }
  return members;
}

}  // namespace step5::noise
