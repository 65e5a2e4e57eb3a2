#include <fmt/core.h>

#include <cmath>

#include "conformance/vectors/cases/blueprint.hpp"
#include "ref_cpu/formats/numbers.hpp"

namespace step5::vectors {
namespace {

/// A score, from a draw of the bell curve and its region.
using Scoring = std::function<float(float drawn, Index region)>;

/// A query for each of the `counts` of candidates. The other regions score `others`.
void selecting(Draft& d, const std::vector<Index>& counts, const Scoring& score, float others = 0) {
  const IndexerConfig& indexer = d.config.indexer;
  d.set("region", static_cast<double>(indexer.region));
  d.set("topk", static_cast<double>(indexer.topk));
  Positions wanted;
  for (const Index count : counts) {  // in turn a region's last token and its first
    wanted.push_back(count * indexer.region + (wanted.size() % 2 == 0 ? indexer.region - 1 : 0));
  }
  const Positions positions = d.positions(wanted);
  const Index regions = positions.back() / indexer.region + 1;
  Rows& scores =
      d.draw("scores", DType::f32, {std::ssize(positions), indexer.heads.groups, regions});
  for (Index row = 0; row < scores.size(); ++row) {
    for (Index i = 0; i < scores.width(); ++i) {
      const bool competes = i % regions < positions[row] / indexer.region;
      scores[row][i] = competes ? score(scores[row][i], i % regions) : others;
    }
  }
}

void selecting(Draft& d, const Scoring& score, float others = 0) {
  const Index topk = d.config.indexer.topk;
  selecting(d, {topk + 1, 2 * topk + 29, 8 * topk + 67}, score, others);
}

float as_drawn(float drawn, Index /*region*/) { return drawn; }

Index most_candidates(const Draft& d) {
  const Index most = (d.config.max_positions - 1) / d.config.indexer.region;
  return d.is_small ? std::min<Index>(most, 16383) : most;
}

/// Scores that agree in their first `bits` bits, and so share a bucket in each radix pass over
/// those. A quarter of the winners lie above the bucket, so that the cut falls inside it. Half
/// stand out within it, so that losing one is no matter of rounding where the bucket is wide
/// enough.
void one_bucket(Draft& d, int bits) {
  const Index candidates = most_candidates(d);
  const Index quarter = Index{1} << (30 - bits);
  const auto in_bucket = [&](Index first, Index count) {
    return float_from(bits_of(2.0F) + static_cast<std::uint32_t>(first + d.below(count)));
  };
  selecting(d, {candidates},
            [&](float /*drawn*/, Index /*region*/) { return in_bucket(0, 2 * quarter); });
  const Index topk = std::min(d.config.indexer.topk, candidates);
  for (Index group = 0; group < d.config.indexer.heads.groups; ++group) {
    const auto scores = part(d["scores"][0], group, candidates + 1);
    for (Index i = 0; i < topk / 4; ++i) scores[d.below(candidates)] = 32;
    for (Index i = 0; i < topk / 2; ++i)
      scores[d.below(candidates)] = in_bucket(3 * quarter, quarter);
  }
}

}  // namespace

Blueprints selector_blueprints() {
  const char* op = "select-regions";
  // clang-format off
  Blueprints all{
    {op, "typical", "scores of both signs", [](Draft& d) { selecting(d, as_drawn); }},
    {op, "budget-edges", "no candidate, one, and one fewer or more than are kept", [](Draft& d) {
       const Index topk = d.config.indexer.topk;
       selecting(d, {0, 1, topk - 1, topk, topk + 1, topk + 2}, as_drawn); }, Sizes::both_quick},
    {op, "ties", "the cut falls among equal scores, of which the lower ids stay", [](Draft& d) {
       selecting(d, [](float x, Index) { return std::round(std::min(x, 1.0F)); }); }, Sizes::both_quick},
    {op, "late-ties", "the same among more than 8,192 regions, which kernels split over blocks", [](Draft& d) {
       selecting(d, {std::min<Index>(most_candidates(d), 9001)},
                 [](float x, Index) { return std::round(std::min(x, 1.0F)); }); }, Sizes::both_quick},
    {op, "zeros", "the best scores are +0 and -0, which are equal", [](Draft& d) {
       selecting(d, [](float x, Index) { return x < -0.5F ? x : std::copysign(0.0F, x - 0.5F); }); }},
    {op, "negative", "every score is below the zeros of the regions that do not compete", [](Draft& d) {
       selecting(d, [](float x, Index) { return -std::abs(x) - 0.01F; }); }},
    {op, "stale-scores", "the query's own region and later ones hold huge scores", [](Draft& d) {
       selecting(d, as_drawn, 1e30F); }},
    {op, "ascending", "each score beats all before it", [](Draft& d) {
       selecting(d, [](float, Index region) { return static_cast<float>(region - 50); }); }},
    {op, "magnitudes", "scores from 2^-100 to 2^100, far beyond F16", [](Draft& d) {
       selecting(d, [&](float x, Index) { return std::ldexp(x, static_cast<int>(d.below(201)) - 100); }); }},
    {op, "longest", "the most regions that a context has, with the best at the end", [](Draft& d) {
       const Index most = most_candidates(d);
       selecting(d, {most / 2 + 2, most}, [&](float x, Index region) { return region >= most - 2 ? x + 9 : x; }); }},
    {op, "all-equal", "every score is the same, so no radix pass narrows the candidates", [](Draft& d) {
       selecting(d, {most_candidates(d) / 4}, [](float, Index) { return 1.5F; }); }},
  };
  // clang-format on
  for (const int bits : {8, 12, 16, 24}) {
    all.push_back({op, fmt::format("one-bucket-{}", bits),
                   fmt::format("nearly all scores share their first {} bits, which overflows a "
                               "bounded buffer of candidates",
                               bits),
                   [bits](Draft& d) { one_bucket(d, bits); },
                   bits == 12 ? Sizes::both_quick : Sizes::both});
  }
  return all;
}

}  // namespace step5::vectors
