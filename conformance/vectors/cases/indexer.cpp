// Summaries, and scores with and without the selection.
#include <cmath>

#include "conformance/vectors/cases/blueprint.hpp"

namespace step5::vectors {
namespace {

/// Tokens from `first` on, which arrive in passes of the given lengths.
void summarizing(Draft& d, std::vector<Index> passes, Index first = 0) {
  std::erase(passes, 0);
  const Index tokens = std::accumulate(passes.begin(), passes.end(), Index{0});
  d.set("region", static_cast<double>(d.config.indexer.region));
  d.list("passes", {std::ssize(passes)}, passes);
  d.positions(position_range(first, first + tokens));
  d.draw("keys", DType::bf16, {tokens, d.config.indexer.heads.dim});
  d.draw("z", DType::bf16, {tokens, d.config.indexer.heads.dim});
}

Index regions_of(const Draft& d, Index count) { return count * d.config.indexer.region; }

void prefill_then_decode(Draft& d, Index prefill, Index steps, Index first = 0) {
  std::vector<Index> passes(1 + steps, 1);
  passes.front() = prefill;
  summarizing(d, passes, first);
}

void shifted_z(Draft& d) {
  summarizing(d, {regions_of(d, 6)});
  for (Index token = 0; token < regions_of(d, 6); ++token) {
    const float shift = token / d.config.indexer.region % 2 == 0 ? 100 : -120;
    for (float& z : d["z"][token]) z = 2 * z + shift;
  }
}

void keys_at_format_ends(Draft& d) {
  summarizing(d, {regions_of(d, 8)});
  std::vector<float> sizes;
  for (const float size : {0.0F, 2e-3F, 2e-2F, 900.0F})
    sizes.insert(sizes.end(), regions_of(d, 1), size);
  scale_rows(d["keys"], sizes);
}

/// The summaries of all `regions` are given, also to queries for which some are still to come.
void scoring(Draft& d, bool selects, Index regions, const Positions& wanted) {
  const IndexerConfig& indexer = d.config.indexer;
  d.set("region", static_cast<double>(indexer.region));
  d.set("groups", static_cast<double>(indexer.heads.groups));
  if (selects) d.set("topk", static_cast<double>(indexer.topk));
  const Index rows = std::ssize(d.positions(wanted));
  d.draw("q", DType::bf16, {rows, indexer.heads.count, indexer.heads.dim});
  d.draw("weights", DType::f32, {rows, indexer.heads.count}, 0.5);
  d.draw("summaries", DType::e4m3, {regions, indexer.heads.dim}, 0.5);
}

void scoring_late(Draft& d, bool selects, Index regions) {
  const Index end = regions_of(d, regions);
  scoring(d, selects, regions, {end * 3 / 4, end - 1, end});
}

Blueprints scoring_blueprints(const char* op, bool selects) {
  const auto past_budget = [](const Draft& d) { return 2 * d.config.indexer.topk + 29; };
  // clang-format off
  return {
    {op, "typical", "about twice as many regions as are kept", [=](Draft& d) {
       scoring_late(d, selects, past_budget(d)); }, Sizes::both_quick},
    {op, "region-edges", "no candidate yet; a region's last token, which cannot score it; the full budget", [=](Draft& d) {
       const Index one = regions_of(d, 1);
       const Index full = regions_of(d, d.config.indexer.topk + 1);
       scoring(d, selects, d.config.indexer.topk + 2, {0, one - 1, one, 2 * one - 1, 2 * one, full - 1, full}); }},
    {op, "zeros", "negative weights, so that the best scores are the many exact zeros", [=](Draft& d) {
       scoring_late(d, selects, 20 * d.config.indexer.topk + 101);
       for (float& weight : d["weights"].values()) weight = -std::abs(weight); }},
    {op, "query-range", "queries that saturate E4M3, and ones that are subnormal in it", [=](Draft& d) {
       scoring_late(d, selects, past_budget(d));
       scale_rows(d["q"], {400, 4e-3F, 1}); }},
    {op, "long", "16,385 regions", [=](Draft& d) { scoring_late(d, selects, 16385); }, Sizes::real},
  };
  // clang-format on
}

}  // namespace

Blueprints indexer_blueprints() {
  // clang-format off
  Blueprints all{
    {"summarize", "prefill", "whole regions, and an open one that gets no summary", [](Draft& d) {
       summarizing(d, {regions_of(d, 34) - 1}); }},
    {"summarize", "decode", "prefill ends inside a region, and single tokens complete it and three more", [](Draft& d) {
       prefill_then_decode(d, regions_of(d, 3) / 2 + 1, regions_of(d, 4)); }, Sizes::both_quick},
    {"summarize", "chunks", "passes that end before, at and after a region's end", [](Draft& d) {
       const Index one = regions_of(d, 1);
       summarizing(d, {one - 1, 1, one + 1, 2 * one - 1, one / 2, 3 * one, one - one / 2, one + 1}); }},
    {"summarize", "long-positions", "the last regions of the context, completed in decode", [](Draft& d) {
       const Index first = std::max<Index>(d.config.max_positions / d.config.indexer.region - 4, 0);
       prefill_then_decode(d, regions_of(d, 2) - 1, regions_of(d, 2) + 1, regions_of(d, first)); }},
    {"summarize", "shifted", "z whose exponential overflows or vanishes unless the maximum is taken off", shifted_z},
    {"summarize", "peaked", "one token outweighs its region", [](Draft& d) {
       summarizing(d, {regions_of(d, 6)});
       scale_rows(d["z"], {6}); }},
    {"summarize", "key-range", "keys that are zero, subnormal in E4M3, and beyond 448", keys_at_format_ends},
  };
  // clang-format on
  std::ranges::move(scoring_blueprints("region-scores", false), std::back_inserter(all));
  std::ranges::move(scoring_blueprints("score-and-select", true), std::back_inserter(all));
  return all;
}

}  // namespace step5::vectors
