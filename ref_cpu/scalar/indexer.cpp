#include "ref_cpu/scalar/indexer.hpp"

#include <array>

#include "ref_cpu/base/error.hpp"
#include "ref_cpu/formats/dot16.hpp"
#include "ref_cpu/scalar/scalar.hpp"

namespace step5::scalar {

Positions complete_regions(const Positions& positions, Index region) {
  Positions regions;
  for (Index row = 0; row + region <= std::ssize(positions); ++row) {
    const Index first = positions[row];
    if (first % region == 0 && positions[row + region - 1] == first + region - 1) {
      regions.push_back(first / region);
    }
  }
  return regions;
}

std::vector<Index> radix_top(std::span<const float> scores, Index count) {
  if (std::ssize(scores) <= count) return position_range(0, std::ssize(scores));

  // Fix the key of the last score kept, a byte at a time from the top.
  std::uint32_t threshold = 0;
  std::uint32_t fixed_bits = 0;
  Index open_places = count;
  for (int shift = 24; shift >= 0; shift -= 8) {
    std::array<Index, 256> histogram{};
    for (const float score : scores) {
      const std::uint32_t key = radix_key(score);
      if ((key & fixed_bits) == threshold) ++histogram[key >> shift & 0xFF];
    }
    std::uint32_t byte = 255;
    for (; histogram[byte] < open_places; --byte) open_places -= histogram[byte];
    threshold |= byte << shift;
    fixed_bits |= 0xFFU << shift;
  }

  // Keep every key above it, and the first few equal to it.
  std::vector<Index> kept;
  for (Index id = 0; id < std::ssize(scores); ++id) {
    const std::uint32_t key = radix_key(scores[id]);
    if (key > threshold || (key == threshold && open_places-- > 0)) kept.push_back(id);
  }
  return kept;
}

void require_finite_score(float score, Index position) {
  if (is_finite(score)) return;
  throw InputError("a score at position {} is not finite, expected finite weights and activations",
                   position);
}

// [region tokens, proxy] twice → [proxy]
Rows apply(const Summarize& op, const Rows& keys, const Rows& z) {
  Rows y(complete_regions(keys.positions(), op.region), keys.width());
  for (Index row = 0; row < y.size(); ++row) {
    const Index first = y.position(row) * op.region;
    float top = -infinity();
    for (Index t = first; t < first + op.region; ++t) {
      for (const float value : z.at(t)) top = maximum(top, value);
    }
    for (Index d = 0; d < y.width(); ++d) {
      float weighted = 0.0F;
      float total = 0.0F;
      for (Index t = first; t < first + op.region; ++t) {
        const float e = exponential(z.at(t)[d] - top);
        weighted = fmaf(e, keys.at(t)[d], weighted);
        total += e;
      }
      y[row][d] = summary_of(weighted, total);
    }
  }
  return y;
}

// [heads, proxy], [heads], [regions, proxy] → [groups, regions]
Rows apply(const RegionScores& op, const Rows& q, const Rows& weights, const Rows& summaries) {
  const Heads& heads = op.indexer.heads;
  Rows y(q.positions(), heads.groups * summaries.size());
  for (Index row = 0; row < q.size(); ++row) {
    const Index candidates = q.position(row) / op.indexer.region;
    for (Index head = 0; head < heads.count; ++head) {
      std::vector<float> query;
      for (const float value : part(q[row], head, heads.dim)) query.push_back(fp8(value));
      const auto scores = part(y[row], head / heads.per_group(), summaries.size());
      for (Index region = 0; region < candidates; ++region) {
        const float match = chain(query.data(), summaries[region].data(), heads.dim);
        scores[region] = add_head_score(scores[region], match, weights[row][head]);
      }
    }
    for (const float score : y[row]) require_finite_score(score, q.position(row));
  }
  return y;
}

// [groups, regions] → [groups, topk + 1]
Rows apply(const SelectRegions& op, const Rows& scores) {
  const Index groups = op.indexer.heads.groups;
  const Index places = op.indexer.topk + 1;
  Rows y(scores.positions(), groups * places);
  for (Index row = 0; row < y.size(); ++row) {
    const Index own = y.position(row) / op.indexer.region;  // never competes, always added
    for (Index group = 0; group < groups; ++group) {
      const auto candidates = part(scores[row], group, scores.width() / groups).first(own);
      std::vector<Index> regions = radix_top(candidates, op.indexer.topk);
      regions.push_back(own);
      regions.resize(places, -1);
      std::ranges::copy(regions, part(y[row], group, places).begin());
    }
  }
  return y;
}

}  // namespace step5::scalar
