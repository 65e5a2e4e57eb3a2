#include "conformance/noise/description.hpp"

#include <fmt/format.h>

#include "conformance/noise/limits.hpp"
#include "conformance/report/pattern.hpp"

namespace step5::noise {
namespace {

using Flaw = RowScore::Flaw;

/// Reports are text, and two digits tell all that a picture can show.
double in_two_digits(double value) {
  return std::isfinite(value) ? std::stod(fmt::format("{:.2g}", value)) : HUGE_VALF;
}

/// The rows in the form that pattern.hpp describes, of which only the first failing one has its
/// worst element.
Judgement as_judgement(const Assessment& found, const Positions& failing) {
  Judgement judgement{.failing = failing};
  for (const RowMeasure& row : found.rows) judgement.rows[row.position] = {row.flaw, row.tally};
  return judgement;
}

Mismatch worst_element(Study& study, const RowMeasure& row) {
  const Rows expected = study.predicted({row.position});
  const Rows found = study.gap().rerunner.evidence().tap(study.gap().target)->read({row.position});
  const Index column = std::ranges::max(position_range(0, found.width()), {}, [&](Index i) {
    return std::abs(found[0][i] - expected[0][i]);
  });
  const double each = row.noise / std::sqrt(static_cast<double>(found.width()));
  return {column, expected[0][column], found[0][column], limits::deviations * each};
}

/// As Mismatch has it for a choice.
void describe_inversion(Study& study, Index position, RowScore& score) {
  const Gap& gap = study.gap();
  const oracle::Recipe& recipe = gap.rerunner.graph()[gap.target].recipe;
  const Members members =
      members_of(recipe, position, gap.rerunner.evidence().tap(gap.target)->read({position})[0]);
  const Election* held = study.choices().election(gap.target, position);
  const Index contests = std::holds_alternative<oracle::ops::TopExperts>(recipe.op)
                             ? 1
                             : gap.rerunner.graph().model().config.heads.groups;
  const Index count = std::ssize(members) / contests;
  const Members winners = held != nullptr ? held->winners : Members(members.size(), 1);
  score.worst.bound = -1;
  for (Index contest = 0; contest < contests; ++contest) {
    Positions left;
    Positions joined;
    for (Index i = contest * count; i < (contest + 1) * count; ++i) {
      if (members[i] != winners[i]) (members[i] != 0 ? joined : left).push_back(i);
    }
    if (left.size() != joined.size()) {
      const auto size_of = [&](const Members& set) {
        return static_cast<double>(std::ranges::count(part(std::span(set), contest, count), 1));
      };
      score.worst = {contest, size_of(winners), size_of(members), 0};
      return;
    }
    if (left.empty() || held == nullptr) continue;
    const auto score_of = [&](Index i) { return held->scores[i]; };
    const Index dropped = std::ranges::max(left, {}, score_of);
    const Index kept = std::ranges::min(joined, {}, score_of);
    const double margin = score_of(dropped) - score_of(kept);
    if (margin <= score.worst.bound) continue;
    score.worst = {contest, static_cast<double>(dropped % count), static_cast<double>(kept % count),
                   margin};
    score.outside = {static_cast<std::int32_t>(contest)};
  }
  score.worst.bound = std::max(score.worst.bound, 0.0);
}

}  // namespace

std::optional<NoiseLevels> levels_of(const Gap& gap, const Assessment& found) {
  const Graph& graph = gap.rerunner.graph();
  if (graph[gap.target].recipe.is_choice()) return {};
  const Index positions = graph.rows(gap.target);
  NoiseLevels levels{.by_position = std::vector(std::min(positions, NoiseLevels::most_bins), -1.0)};
  std::vector<double> shares;
  std::vector<double> ratios;
  for (const RowMeasure& row : found.rows) {
    if (row.size > 0) shares.push_back(row.noise / row.size);
    ratios.push_back(row.ratio());
    double& bin = levels.by_position[row.position * std::ssize(levels.by_position) / positions];
    bin = std::max(bin, row.ratio());
  }
  for (double& bin : levels.by_position)
    bin = in_two_digits(std::min(bin, NoiseLevels::most_shown));
  levels.noise = quantile(shares, 0.5);
  levels.error = std::min(quantile(ratios, 0.5), NoiseLevels::most_shown);

  // Found 39 times in 40.
  const auto visible = [&](const PartFactor& part) {
    return part.threshold(found.precision_factor) + std::abs(part.estimate.bias) +
           2 * part.estimate.error;
  };
  levels.smallest_seen["one row"] = in_two_digits(limits::size(1) * quantile(shares, 1));
  for (const PartFactor& part : found.parts) {
    double& smallest = levels.smallest_seen[std::string(part.name)];
    smallest = std::max(smallest, in_two_digits(visible(part)));
  }
  return levels;
}

Finding describe(const Gap& gap, const Edits& given, const Assessment& failure,
                 const Diagnosis& diagnosis) {
  Judgement judgement = as_judgement(failure, diagnosis.rows);
  const Index first = diagnosis.rows.front();
  Study study(gap, {given}, 2);
  study.measure({first});
  if (study.is_of_choice()) {
    describe_inversion(study, first, judgement.rows.at(first));
  } else {
    judgement.rows.at(first).worst = worst_element(study, failure.at(first));
  }

  Finding finding = step5::describe(gap.rerunner.evidence(), gap.target, judgement);
  if (!study.is_of_choice() && !failure.oversized.empty()) {
    std::vector<double> ratios;
    for (const Index position : diagnosis.rows) ratios.push_back(failure.at(position).ratio());
    finding.pattern.push_back(
        fmt::format("their error is {:.3g} times a correct port's noise", quantile(ratios, 0.5)));
  }
  const std::vector<Lead>& leads = failure.directions.leads;
  if (!leads.empty() && diagnosis.rows == leads.front().rows &&
      witness_rows(judgement.positions()).size() < failure.rows.size()) {
    finding.pattern.emplace_back(
        "only a sample of the rows was tested for this, so others may have it too");
  }
  std::ranges::copy(diagnosis.notes, std::back_inserter(finding.pattern));
  finding.verdict = diagnosis.verdict;
  finding.possible = {diagnosis.verdict};
  if (diagnosis.verdict != Verdict::wrong) finding.possible.push_back(Verdict::wrong);
  finding.causes = diagnosis.causes;
  if (!diagnosis.causes.empty()) {
    finding.on_top_of = diagnosis.on_top_of;
  } else if (!diagnosis.on_top_of.empty()) {
    finding.pattern.push_back(fmt::format("other rows fail too, and {} gives their values",
                                          diagnosis.on_top_of.front()->id));
  }
  finding.measured = diagnosis.measured;
  return finding;
}

Finding describe_unusable(const Evidence& evidence, NodeId node, const Positions& judged,
                          const Positions& unusable) {
  const bool is_choice = evidence.graph()[node].recipe.is_choice();
  Judgement judgement{.failing = unusable};
  for (const Index position : judged) judgement.rows[position];
  for (const Index position : unusable) {
    judgement.rows[position].flaw = is_choice ? Flaw::invalid_choice : Flaw::not_finite;
  }
  const Rows stored = evidence.tap(node)->read({unusable.front()});
  const Index column = std::ranges::find_if_not(stored[0], is_finite) - stored[0].begin();
  judgement.rows[unusable.front()].worst =
      is_choice ? Mismatch{-1, 0, NAN} : Mismatch{column, NAN, stored[0][column]};

  Finding finding = step5::describe(evidence, node, judgement);
  finding.possible = {Verdict::wrong};
  finding.is_non_finite = !is_choice;
  return finding;
}

}  // namespace step5::noise
