#include "conformance/certify/suite/schedules.hpp"

#include <numeric>

namespace step5::certify {
namespace {

constexpr Index longest_of_short_tier = 513;

/// The sizes of a request's passes.
using Passes = std::vector<Index>;

Passes then_decode(Passes passes, Index steps) {
  passes.insert(passes.end(), steps, 1);
  return passes;
}

class Schedule {
 public:
  Schedule(const Geometry& fixture, std::string title)
      : fixture_(fixture), plan_{.fixture = fixture.name, .title = std::move(title)} {}

  /// A request that joins at the step `first`.
  Schedule& at(Index first, const Passes& passes, std::optional<Prefix> prefix = {}) {
    const Index sequence = std::ssize(plan_.lengths);
    plan_.lengths.push_back(
        {std::accumulate(passes.begin(), passes.end(), prefix ? prefix->tokens : 0), 0, prefix});
    plan_.steps.resize(std::max<Index>(std::ssize(plan_.steps), first + std::ssize(passes)));
    for (const Index tokens : passes) plan_.steps[first++].push_back({sequence, tokens});
    return *this;
  }

  /// One that comes when all others have ended.
  Schedule& next(const Passes& passes, std::optional<Prefix> prefix = {}) {
    return at(std::ssize(plan_.steps), passes, prefix);
  }

  /// After its prefill, each pass keeps 1 to 3 tokens and rejects 1 to 4, in every combination.
  Schedule& with_drafts(Index prefill, Index length) {
    Passes passes{prefill};
    for (Index left = length - prefill; left > 0; left -= passes.back())
      passes.push_back(std::min(left, 1 + std::ssize(passes) % 3));
    at(0, passes);
    for (Index step = 1; step < std::ssize(passes); ++step)
      plan_.steps[step].back().rejected.resize(4 - step % 4);
    return *this;
  }

  ModelCase plan() const {
    ModelCase plan = plan_;
    const Index longest = std::ranges::max(plan.lengths, {}, &Length::tokens).tokens;
    plan.tier = longest > fixture_.limit          ? Tier::sparse
                : longest > longest_of_short_tier ? Tier::dense
                                                  : Tier::brief;
    plan.is_optional = plan.taps_indexer = plan.tier == Tier::sparse;
    // Only the selection is new past the release's limit, so such a run stops after the first.
    if (plan.is_optional && longest > longest_of_short_tier) plan.last_layer = fixture_.first_full;
    return plan;
  }

 private:
  const Geometry& fixture_;
  ModelCase plan_;
};

/// Requests that hit the first, which has gone on to its end. The last is itself hit.
ModelCase hits(const Geometry& fixture, std::string title, const Passes& donor,
               const Positions& lengths, Index own) {
  Schedule schedule(fixture, std::move(title));
  schedule.next(donor);
  for (const Index tokens : lengths) schedule.next(then_decode({own - 2}, 2), Prefix{0, tokens});
  return schedule.next({2, 1}, Prefix{std::ssize(lengths), lengths.back() + own - 3}).plan();
}

ModelCase chunked(const Geometry& fixture, std::string title, const Passes& passes) {
  return Schedule(fixture, std::move(title)).next(passes).plan();
}

/// One more request joins in each step, so that every number up to seven decodes at once.
ModelCase staggered(const Geometry& fixture, std::string title, const Passes& prompts) {
  Schedule schedule(fixture, std::move(title));
  for (Index i = 0; i < std::ssize(prompts); ++i)
    schedule.at(i, then_decode({prompts[i]}, std::ssize(prompts) + 1 - i + i % 2));
  return schedule.plan();
}

// A region has 8 tokens, and a page in most engines 16, 64 or 256.
std::vector<ModelCase> small_cases(std::string_view area, const Geometry& mini) {
  if (area == "prefix") {
    return {hits(mini, "hits", then_decode({30}, 4), {16, 21, 27}, 12),
            hits(mini, "selection", then_decode({76}, 4), {48, 53, 79}, 20)};
  }
  if (area == "drafts") {
    return {Schedule(mini, "rejections").with_drafts(5, 36).plan(),
            Schedule(mini, "selection").with_drafts(37, 84).with_drafts(50, 75).plan()};
  }
  if (area == "chunks") {
    return {Schedule(mini, "chunks").next({3, 5, 1, 26, 5}).next({24, 16}).plan(),
            chunked(mini, "selection", {7, 30, 2, 25, 9, 24, 23})};
  }
  Schedule wide_pass(mini, "297-rows");
  for (Index tokens = 29; tokens <= 37; ++tokens)
    wide_pass.at(0, then_decode({tokens}, 1 + tokens % 2));
  return {staggered(mini, "staggered", {30, 1, 22, 9, 26, 3, 17}), wide_pass.plan(),
          staggered(mini, "selection", {61, 5, 38})};
}

std::vector<ModelCase> large_cases(std::string_view area, const Geometry& large) {
  const Index window = large.window;
  const Index limit = large.limit;
  if (area == "prefix") {
    return {hits(large, "window", {256, window - 253, 64}, {256, window + 3}, 20),
            hits(large, "past-limit", {limit + 56, 40}, {limit + 29}, 20)};
  }
  if (area == "drafts") {
    return {Schedule(large, "window").with_drafts(window - 12, window + 24).plan(),
            Schedule(large, "past-limit").with_drafts(limit - 9, limit + 26).plan()};
  }
  if (area == "chunks") {
    return {chunked(large, "window", {100, window - 101, 1, 2, window + 1, 7, 40}),
            chunked(large, "past-limit", {limit - 104, 101, 3, 1, 30, 9})};
  }
  return {Schedule(large, "beside-chunks")
              .at(0, then_decode({300, 300, 40}, 3))
              .at(1, then_decode({20}, 4))
              .at(2, then_decode({window + 9}, 2))
              .plan()};
}

std::vector<ModelCase> harsh_cases(const Geometry& mini) {
  const auto on = [&](std::string fixture, std::string title, Index tokens) {
    ModelCase plan = chunked(mini, std::move(title), then_decode({tokens - 4}, 4));
    plan.fixture = std::move(fixture);
    return plan;
  };
  ModelCase nvfp4 = on("harsh", "nvfp4", mini.limit);
  nvfp4.experts = "nvfp4";
  ModelCase ragged = on("ragged", "widths", mini.limit);
  nvfp4.is_optional = ragged.is_optional = true;
  return {on("harsh", "weights", mini.limit), nvfp4, ragged, on("harsh", "selection", 72)};
}

}  // namespace

std::vector<ModelCase> serving_cases(std::string_view area, bool real_widths) {
  const Geometry mini("mini");
  const Geometry large(real_widths ? "lean" : "long");
  if (area == "harsh") return real_widths ? std::vector<ModelCase>() : harsh_cases(mini);
  if (area == "very-long") {
    Passes passes(16, 8192);
    passes.push_back(100);
    ModelCase plan = chunked(large, "131176", then_decode(passes, 4));
    plan.is_optional = false;
    plan.tier = Tier::none;
    return {plan};
  }
  std::vector<ModelCase> cases = large_cases(area, large);
  if (!real_widths) std::ranges::copy(small_cases(area, mini), std::back_inserter(cases));
  std::ranges::stable_sort(cases, {}, &ModelCase::tier);
  return cases;
}

}  // namespace step5::certify
