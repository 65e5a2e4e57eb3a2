#include "conformance/oracle/choice.hpp"

namespace step5::oracle {
namespace {

constexpr double impossible = std::numeric_limits<double>::infinity();

/// Contests number in the millions at most, so they need less room than elements do: a difference
/// passes 5 standard deviations 3 times in 10^7.
constexpr double max_choice_deviations = 5;

bool is_set_below(const Chosen& sorted, Index end) {
  return std::ranges::adjacent_find(sorted) == sorted.end() &&
         (sorted.empty() || (sorted.front() >= 0 && sorted.back() < end));
}

}  // namespace

Contest::Contest(std::vector<Uncertain> scores, Index keep, bool ties_to_higher, bool has_free_ties)
    : scores_(std::move(scores)),
      ties_to_higher_(ties_to_higher),
      has_free_ties_(has_free_ties),
      winners_(position_range(0, std::ssize(scores_))) {
  for (Uncertain& score : scores_) {
    if (!std::isfinite(score.value)) score = -std::numeric_limits<double>::max();
  }
  if (keep >= std::ssize(scores_)) return;
  std::ranges::nth_element(winners_, winners_.begin() + keep, [&](Index a, Index b) {
    return outranks(scores_[a].value, a, scores_[b].value, b);
  });
  winners_.resize(keep);
  std::ranges::sort(winners_);
}

bool Contest::outranks(double a, Index a_id, double b, Index b_id) const {
  return a != b ? a > b : (ties_to_higher_ ? a_id > b_id : a_id < b_id);
}

double Contest::deviations(Index kept, Index dropped) const {
  const Uncertain& low = scores_[kept];
  const Uncertain& high = scores_[dropped];
  if (!outranks(high.value, dropped, low.value, kept)) return 0;
  if (has_free_ties_ && high.value == low.value) return 0;
  // Scores without any error are held to the tie rule.
  if (outranks(high.value - high.limit(), dropped, low.value + low.limit(), kept))
    return impossible;
  const double margin = (high.value - low.value) / std::sqrt(low.variance + high.variance);
  return margin > max_choice_deviations ? impossible : margin;
}

std::pair<Chosen, Chosen> Contest::near_the_cut(const Chosen& chosen) const {
  Chosen members = chosen;
  Chosen others;
  std::ranges::set_difference(position_range(0, std::ssize(scores_)), chosen,
                              std::back_inserter(others));
  const auto least = [&](Index id) { return scores_[id].value - scores_[id].limit(); };
  const auto most = [&](Index id) { return scores_[id].value + scores_[id].limit(); };
  if (members.empty() || others.empty()) return {};
  const double floor = least(std::ranges::min(members, {}, least));
  const double ceiling = most(std::ranges::max(others, {}, most));
  std::erase_if(members, [&](Index id) { return least(id) > ceiling; });
  std::erase_if(others, [&](Index id) { return most(id) < floor; });
  return {members, others};
}

Inversion Contest::worst_inversion(const Chosen& chosen) const {
  Inversion worst;
  const auto [members, others] = near_the_cut(chosen);
  for (const Index kept : members) {
    for (const Index dropped : others) {
      const double found = deviations(kept, dropped);
      if (found > worst.deviations) worst = {kept, dropped, found};
      if (found == impossible) return worst;
    }
  }
  return worst;
}

std::vector<Alternative> Contest::alternatives(const Chosen& chosen, Index most) const {
  std::vector<Alternative> found;
  const auto [members, others] = near_the_cut(chosen);
  for (const Index leaving : members) {
    for (const Index joining : others) {
      if (deviations(joining, leaving) == impossible) continue;
      Chosen swapped = chosen;
      std::ranges::replace(swapped, leaving, joining);
      std::ranges::sort(swapped);
      const double worst = worst_inversion(swapped).deviations;
      if (worst != impossible) found.push_back({std::move(swapped), worst});
      if (std::ssize(found) > most) return found;
    }
  }
  std::ranges::sort(found, {}, &Alternative::deviations);
  return found;
}

std::vector<double> Contest::margins() const {
  std::vector<double> margins(scores_.size(), impossible);
  const auto [members, others] = near_the_cut(winners_);
  if (members.empty() || others.empty()) return margins;

  // To change sides, a candidate has to pass the nearest one on the other side.
  const auto value = [&](Index id) { return scores_[id].value; };
  const Index last = std::ranges::min(members, {}, value);
  const Index runner_up = std::ranges::max(others, {}, value);
  for (const Index id : members) margins[id] = deviations(runner_up, id);
  for (const Index id : others) margins[id] = deviations(id, last);
  return margins;
}

// As with a rounding, an error of z deviations brings the whole swap. Weighting the swap by its
// chance would be right on average, and too little in the very rows where it happens.
std::vector<double> Contest::doubts() const {
  std::vector<double> doubts = margins();
  for (double& z : doubts) z = 1 / std::max(2.0, square(z));
  return doubts;
}

double Contest::expected_flips() const {
  const std::vector<double> z = margins();
  double total = 0;
  for (const Index id : winners_)
    total += has_free_ties_ && z[id] == 0 ? 1 : std::exp(-square(z[id]) / 2) / 2;
  return total;
}

std::vector<Contest> contests_of(const Arithmetic& a, std::span<const Uncertain> input,
                                 Index position) {
  std::vector<Contest> contests;
  if (const auto* op = std::get_if<ops::TopExperts>(&a.recipe.op)) {
    std::vector<Uncertain> scores = router_affinities(op->scoring, a, input);
    const std::vector<float> bias = op->scoring.bias.floats();
    for (std::size_t i = 0; op->uses_bias && i < scores.size(); ++i) {
      scores[i] = a.narrowed(scores[i] + a.narrowed(op->scoring.bias_format.round(bias[i])));
    }
    contests.emplace_back(std::move(scores), op->slots);
    return contests;
  }

  const auto& op = std::get<ops::SelectRegions>(a.recipe.op);
  const Index groups = op.indexer.heads.groups;
  for (Index group = 0; group < groups; ++group) {
    std::vector<Uncertain> scores;
    for (const Uncertain& score :
         part(input, group, std::ssize(input) / groups).first(position / op.indexer.region)) {
      const Uncertain ranked = op.by_magnitude && score.value < 0 ? -score : score;
      scores.push_back(score.value == 0 ? score : a.narrowed(ranked));
    }
    contests.emplace_back(std::move(scores), op.indexer.topk, op.ties_to_higher, op.has_free_ties);
  }
  return contests;
}

Index choice_width(const Recipe& recipe) {
  if (const auto* op = std::get_if<ops::TopExperts>(&recipe.op)) return op->slots;
  const auto& op = std::get<ops::SelectRegions>(recipe.op);
  return op.indexer.heads.groups * op.regions;
}

void write_choice(const Recipe& recipe, Index position, Index index, const Chosen& chosen,
                  const std::vector<double>& doubts, std::span<Uncertain> row) {
  const auto* op = std::get_if<ops::SelectRegions>(&recipe.op);
  if (op == nullptr) {
    for (std::size_t slot = 0; slot < chosen.size(); ++slot) {
      row[slot] = {static_cast<double>(chosen[slot]), doubts.empty() ? 0 : doubts[chosen[slot]], 0};
    }
    return;
  }
  const auto members = part(row, index, op->regions);
  for (std::size_t id = 0; id < doubts.size(); ++id) members[id].variance = doubts[id];
  for (const Index id : chosen) members[id].value = 1;
  members[position / op->indexer.region] = 1;
}

std::optional<std::vector<Chosen>> read_choice(const Recipe& recipe, Index position,
                                               std::span<const float> ids) {
  if (!std::ranges::all_of(ids, [](float id) { return std::abs(id) < 0x1p30F; })) return {};
  if (const auto* op = std::get_if<ops::TopExperts>(&recipe.op)) {
    Chosen experts(ids.begin(), ids.end());
    std::ranges::sort(experts);
    if (!is_set_below(experts, op->scoring.bias.spec.elements())) return {};
    return std::vector<Chosen>(1, experts);
  }

  const IndexerConfig& indexer = std::get<ops::SelectRegions>(recipe.op).indexer;
  const Index own = position / indexer.region;
  std::vector<Chosen> sets;
  for (Index group = 0; group < indexer.heads.groups; ++group) {
    const auto list = part(ids, group, std::ssize(ids) / indexer.heads.groups);
    Chosen& regions = sets.emplace_back(list.begin(), list.end());
    std::erase(regions, -1);
    if (std::erase(regions, own) != 1 || !is_set_below(regions, own)) return {};
  }
  return sets;
}

}  // namespace step5::oracle
