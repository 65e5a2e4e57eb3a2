#include "conformance/replay/judge.hpp"

#include "conformance/replay/flips.hpp"
#include "ref_cpu/base/parallel.hpp"

namespace step5 {
namespace {

/// Over many layers the bounds grow until they admit anything. But flips replace only parts of the
/// residual, so a correct port's stays related to the reference's, and so does what is read off it.
bool follows_residual(Tap tap) {
  using enum Tap;
  return tap == attn_norm || tap == attn_residual || tap == ffn_norm || tap >= out;
}

std::vector<RowScore> score_block(Replay& replay, NodeId node, const Positions& positions,
                                  const Scenario& scenario) {
  const TraceTap& tap = *replay.evidence().tap(node);
  const oracle::Recipe recipe = replay.recipe(node, scenario);
  const Rows found = tap.read(positions);
  std::vector<RowScore> scores(positions.size());
  if (recipe.is_choice()) {
    const auto contests = replay.contests(node, positions, scenario);
    parallel_for(found.size(), [&](Index row) {
      scores[row] = score_choice(recipe, positions[row], contests[row], found[row]);
    });
  } else {
    const oracle::Estimates expected = replay.predict(node, positions, scenario);
    const Positions direct = replay.evidence().rows_with_inputs(node, positions);
    parallel_for(found.size(), [&](Index row) {
      scores[row] = score_values({recipe, scenario.tolerance}, expected[row], found[row],
                                 oracle::format_of(tap.storage(positions[row])),
                                 !std::ranges::binary_search(direct, positions[row]));
      if (follows_residual(replay.evidence().graph()[node].id.tap) &&
          scores[row].tally.relative_error() >= 1) {
        scores[row].flaw = RowScore::Flaw::too_far;
      }
    });
  }
  return scores;
}

/// Rows fail on their own, or together when the rest of the tap is too far off as a whole.
void find_failing(Judgement& judgement) {
  Tally passing;
  for (const auto& [position, row] : judgement.rows) {
    if (!row.fails()) passing += row.tally;
  }
  judgement.failing.clear();
  for (const auto& [position, row] : judgement.rows) {
    const Tally& own = row.tally;
    const bool is_noisy =
        own.squared_deviations > own.elements || own.misses > 3 * own.expected_misses + 1;
    if (row.fails() || (passing.is_too_noisy() && is_noisy) ||
        (passing.flips_too_often() && own.flips > 0)) {
      judgement.failing.push_back(position);
    }
  }
}

}  // namespace

Tally Judgement::total(const Positions& positions) const {
  Tally sum;
  for (const Index position : positions) sum += rows.at(position).tally;
  return sum;
}

Positions Judgement::positions() const {
  Positions all;
  for (const auto& [position, row] : rows) all.push_back(position);
  return all;
}

Tally Judgement::total() const { return total(positions()); }

Judgement compare(Replay& replay, NodeId node, const Positions& positions,
                  const Scenario& scenario) {
  Judgement judgement;
  for (const Positions& block : in_blocks(positions, replay.block_rows(node))) {
    std::vector<RowScore> scores = score_block(replay, node, block, scenario);
    for (std::size_t i = 0; i < block.size(); ++i) judgement.rows[block[i]] = std::move(scores[i]);
  }
  find_failing(judgement);
  return judgement;
}

Judgement judge(Replay& replay, NodeId node, const Positions& positions, const Scenario& scenario) {
  Judgement judgement = compare(replay, node, positions, scenario);
  if (!judgement.failing.empty() && !scenario.doubts_all_choices) {
    follow_flips(replay, node, scenario, judgement);
    find_failing(judgement);
  }
  return judgement;
}

}  // namespace step5
