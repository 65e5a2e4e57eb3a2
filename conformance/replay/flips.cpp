#include "conformance/replay/flips.hpp"

#include <set>

#include "ref_cpu/checkpoint/overlay.hpp"

namespace step5 {
namespace {

constexpr Index max_alternatives = 16;  // for one contest
constexpr Index max_guesses = 40;       // for one row
constexpr Index batch_rows = 12;

/// A best-first search over one row's hidden choices.
struct Search {
  /// Children of the guess that fitted best come first, and among them the likeliest.
  std::multimap<std::pair<double, double>, Overrides> frontier;
  std::set<Overrides> seen;
  Overrides guess;
  double error = 0;
  bool is_too_wide = false;
  bool solved = false;

  /// Adds the guesses that differ from the current one in this contest.
  void branch(ContestId id, const oracle::Contest& contest) {
    const auto forced = guess.find(id);
    const std::vector<oracle::Alternative> alternatives = contest.alternatives(
        forced != guess.end() ? forced->second : contest.winners(), max_alternatives);
    is_too_wide |= std::ssize(alternatives) > max_alternatives && guess.empty();
    for (const auto& [chosen, deviations] : alternatives) {
      Overrides next = guess;
      // Later choices depend on this one, so they start afresh.
      std::erase_if(next, [&](const auto& entry) { return entry.first.node > id.node; });
      next[id] = chosen;
      if (chosen == contest.winners()) next.erase(id);
      if (!next.empty() && seen.insert(next).second) frontier.insert({{error, deviations}, next});
    }
  }

  bool take_next() {
    if (solved || is_too_wide || frontier.empty()) return false;
    guess = frontier.extract(frontier.begin()).mapped();
    return true;
  }
};

class Follower {
 public:
  Follower(Replay& replay, NodeId node, const Scenario& scenario, Judgement& judgement)
      : replay_(replay), node_(node), scenario_(scenario), judgement_(judgement) {}

  /// The hidden choices behind these rows that the trace can reveal.
  Demand hidden_choices(const Positions& positions) const {
    const Evidence& evidence = replay_.evidence();
    Demand choices;
    for (const auto& [gap, rows] : evidence.gaps_before(node_, positions)) {
      if (!evidence.graph()[gap].recipe.is_choice() || !replay_.is_open_to_scenarios(gap)) continue;
      for (const Index position : shared(rows, positions)) {
        if (evidence.reveals_choice(gap, position)) choices[gap].push_back(position);
      }
    }
    return choices;
  }

  /// Returns how many of the rows still fail.
  Index resolve(const Positions& positions) {
    std::map<Index, Search> searches;
    for (const Index p : positions) searches[p].error = judgement_.rows.at(p).tally.squared_error;
    Positions open = positions;
    for (Index tries = 0; !open.empty() && tries < max_guesses; ++tries) {
      branch(searches, open);
      std::erase_if(open, [&](Index p) { return !searches.at(p).take_next(); });
      try_guesses(searches, open);
      std::erase_if(open, [&](Index p) { return searches.at(p).solved; });
    }

    Positions too_wide;
    for (const auto& [position, search] : searches) {
      if (search.is_too_wide) too_wide.push_back(position);
    }
    Scenario doubting = scenario_;
    doubting.doubts_all_choices = true;
    for (const auto& [position, score] : compare(replay_, node_, too_wide, doubting).rows) {
      if (!score.fails()) judgement_.rows.at(position) = score;
    }
    return std::ranges::count_if(positions, [&](Index p) { return judgement_.rows.at(p).fails(); });
  }

  void count_expected_flips() {
    for (const auto& [choice, positions] : hidden_choices(judgement_.positions())) {
      for (const Positions& block : in_blocks(positions, replay_.block_rows(choice))) {
        const auto contests = replay_.contests(choice, block, scenario_);
        for (std::size_t i = 0; i < block.size(); ++i) {
          judgement_.rows.at(block[i]).tally.expected_flips += expected_flips(contests[i]);
        }
      }
    }
  }

 private:
  /// A row's choices affect only that row, so all rows' guesses share one replay.
  Scenario with_guesses(const std::map<Index, Search>& searches, const Positions& open) const {
    Scenario scenario = scenario_;
    for (const Index position : open) {
      const Overrides& guess = searches.at(position).guess;
      scenario.overrides.insert(guess.begin(), guess.end());
    }
    return scenario;
  }

  void branch(std::map<Index, Search>& searches, const Positions& open) const {
    const Scenario scenario = with_guesses(searches, open);
    for (const auto& [choice, positions] : hidden_choices(open)) {
      const auto contests = replay_.contests(choice, positions, scenario);
      for (std::size_t row = 0; row < positions.size(); ++row) {
        for (Index i = 0; i < std::ssize(contests[row]); ++i) {
          searches.at(positions[row]).branch({choice, positions[row], i}, contests[row][i]);
        }
      }
    }
  }

  void try_guesses(std::map<Index, Search>& searches, const Positions& open) {
    Judgement tried;
    try {
      tried = compare(replay_, node_, open, with_guesses(searches, open));
    } catch (const MissingWeight&) {
      // A guess that needs an expert which the port did not give is not the port's.
      if (open.size() == 1) searches.at(open.front()).error = HUGE_VAL;
      for (std::size_t i = 0; open.size() > 1 && i < open.size(); ++i)
        try_guesses(searches, {open[i]});
    }
    for (const auto& [position, score] : tried.rows) {
      Search& search = searches.at(position);
      search.error = score.tally.squared_error;
      if (score.fails()) continue;
      search.solved = true;
      RowScore& kept = judgement_.rows.at(position) = score;
      for (const auto& [contest, chosen] : search.guess) {
        kept.tally.flips += 1;
        if (replay_.evidence().graph()[contest.node].id.tap == Tap::regions)
          kept.tally.region_flips += 1;
      }
    }
  }

  Replay& replay_;
  NodeId node_;
  const Scenario& scenario_;
  Judgement& judgement_;
};

}  // namespace

void follow_flips(Replay& replay, NodeId node, const Scenario& scenario, Judgement& judgement) {
  Follower follower(replay, node, scenario, judgement);
  Positions failing = judgement.failing;
  std::erase_if(failing, [&](Index position) {
    const RowScore& row = judgement.rows.at(position);
    return !row.fails() || (row.flaw != RowScore::Flaw::none && row.outside.empty());
  });
  if (follower.hidden_choices(failing).empty()) return;

  for (const Positions& batch : in_blocks(failing, batch_rows)) {
    // Once most of a batch is beyond any choice, the tap is at fault and its first row is known.
    if (2 * follower.resolve(batch) > batch_rows) break;
  }
  follower.count_expected_flips();
}

}  // namespace step5
