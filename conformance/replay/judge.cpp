#include "conformance/replay/judge.hpp"

#include "conformance/replay/flips.hpp"
#include "ref_cpu/base/parallel.hpp"

namespace step5 {
namespace {

/// Over many layers the bounds grow until they admit anything. But flips replace only parts of the
/// residual, so a correct port's stays related to the reference's, and so does what is read off it.
bool follows_residual(Tap tap) {
  using enum Tap;
  tap = role_of(tap);
  return tap == attn_norm || tap == attn_residual || tap == ffn_norm || is_layer_output(tap);
}

/// A port may dump keys and values as its cache holds them.
RowScore score_as_cached(const oracle::Arithmetic& a, std::span<const oracle::Uncertain> expected,
                         std::span<const float> found, oracle::Format storage, bool across_gap) {
  std::vector<oracle::Uncertain> coded;
  for (const oracle::Uncertain& x : expected) coded.push_back(a.round(x, a.recipe.output));
  for (Index head = 0; head < std::ssize(coded) / a.recipe.cached_width; ++head) {
    a.encode(a.recipe.cached, part(std::span(coded), head, a.recipe.cached_width));
  }
  for (oracle::Uncertain& x : coded) x = x * 1.0;  // the product of a code and its scale
  return score_values({{}, a.tolerance}, coded, found, storage, across_gap);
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
      const oracle::Arithmetic a{recipe, scenario.tolerance};
      const oracle::Format storage = oracle::format_of(tap.storage(positions[row]));
      const bool across_gap = !std::ranges::binary_search(direct, positions[row]);
      scores[row] = score_values(a, expected[row], found[row], storage, across_gap);
      if (!recipe.cached.is_none() && scores[row].tally.squared_error > 0) {
        RowScore cached = score_as_cached(a, expected[row], found[row], storage, across_gap);
        if (cached.tally.squared_error < scores[row].tally.squared_error)
          scores[row] = std::move(cached);
      }
      if (follows_residual(replay.evidence().graph()[node].id.tap) &&
          scores[row].tally.relative_error() >= 1) {
        scores[row].flaw = RowScore::Flaw::too_far;
      }
    });
  }
  return scores;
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

bool looks_like_rounding(const Judgement& failure, bool magnifies) {
  Index local_rows = 0;
  for (const Index position : failure.failing) {
    const RowScore& row = failure.rows.at(position);
    if (row.flaw == RowScore::Flaw::not_finite || row.flaw == RowScore::Flaw::invalid_choice)
      return false;
    local_rows += row.is_local ? 1 : 0;
  }
  // Sums that are rounded on the way can also put an element or two of a row far off.
  if ((magnifies ? 1 : 4) * local_rows >= std::ssize(failure.failing)) return false;
  const std::optional<double> factor = failure.total(failure.failing).constant_factor();
  return std::abs(factor.value_or(1) - 1) <= oracle::bf16.step(1);
}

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
