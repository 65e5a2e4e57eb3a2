#include <fmt/core.h>

#include "conformance/vectors/cases/blueprint.hpp"

namespace step5::vectors {
namespace {

constexpr Index page_tokens = 64;

/// Where a sequence's pages lie in the pool.
struct Paging {
  bool shuffled = false;
  Index boundary_bytes = 0;  ///< if set, every other page lies across or past this offset
};

/// Queries, and the keys and values of some positions.
class Scene {
 public:
  Scene(Draft& d, const Positions& queries, const Positions& cached, const Paging& paging)
      : d_(d),
        heads_(d.config.heads),
        queries_(queries),
        pages_(page_table(cached.back() / page_tokens + 1, paging)) {
    for (const Index position : cached) slots_.push_back(slot_of(position));
    std::ranges::sort(slots_);
    d.set("page", page_tokens);
    d.list("page_table", {std::ssize(pages_)}, pages_);
    d.draw("q", DType::bf16, {std::ssize(queries), heads_.count, heads_.dim}, 1.5);
    for (const char* cache : {"keys", "values"}) {
      d.draw(cache, DType::bf16, {std::ssize(slots_), heads_.groups, heads_.dim});
      d.scatter(cache, slots_, (std::ranges::max(pages_) + 1) * page_tokens);
    }
  }

  /// Points the heads in turn at the keys that are `ages` older than their query. One key among
  /// hundreds then counts, whether it is wrongly seen or wrongly missed.
  void aim_at(const std::vector<Index>& ages) const {
    for (Index row = 0; row < std::ssize(queries_); ++row) {
      for (Index head = 0; head < heads_.count; ++head) {
        const Index target = queries_[row] - ages[(row + head) % ages.size()];
        if (target < 0 || !std::ranges::binary_search(slots_, slot_of(target))) continue;
        const Index place = std::ranges::lower_bound(slots_, slot_of(target)) - slots_.begin();
        std::ranges::transform(part(d_["keys"][place], head / heads_.per_group(), heads_.dim),
                               part(d_["q"][row], head, heads_.dim).begin(),
                               [](float x) { return x / 2; });
      }
    }
  }

 private:
  std::vector<Index> page_table(Index count, const Paging& paging) const {
    std::vector<Index> pages = position_range(0, count);
    if (paging.shuffled) pages = d_.shuffled(pages);
    const Index page_bytes = page_tokens * heads_.groups * heads_.dim * size_of(DType::bf16);
    for (Index i = 0; paging.boundary_bytes > 0 && i < count; i += 2) {
      pages[i] = std::max(count, paging.boundary_bytes / page_bytes) + i / 2;
    }
    return pages;
  }

  Index slot_of(Index position) const {
    return pages_[position / page_tokens] * page_tokens + position % page_tokens;
  }

  Draft& d_;
  Heads heads_;
  Positions queries_;
  std::vector<Index> pages_;
  std::vector<Index> slots_;
};

/// The caches also hold the keys just outside each window.
Scene sliding(Draft& d, const Positions& wanted, const Paging& paging = {}) {
  const Index window = d.config.window;
  d.set("window", static_cast<double>(window));
  const Positions queries = d.positions(wanted);
  Positions cached;
  for (const Index p : queries)
    cached = united(cached, position_range(std::max<Index>(p - window - 1, 0), p + 3));
  return {d, queries, cached, paging};
}

/// Each query and group keeps its own regions, out of a stock that is not much larger than topk so
/// that the files stay small. The caches hold the stock, and the queries' regions to their ends.
Scene sparse(Draft& d, const Positions& wanted, const Paging& paging = {}) {
  const IndexerConfig& indexer = d.config.indexer;
  const Index region = indexer.region;
  d.set("region", static_cast<double>(region));
  const Positions queries = d.positions(wanted);
  const Index earliest = queries.front() / region;
  Positions stock = d.some_of(position_range(0, earliest), indexer.topk + 48);
  stock = united(stock, position_range(earliest, (queries.back() + 1) / region + 1));

  std::vector<Index> lists;
  for (Index line = 0; line < std::ssize(queries) * indexer.heads.groups; ++line) {
    const Index own = queries[line / indexer.heads.groups] / region;
    std::ranges::copy(d.some_of({stock.begin(), std::ranges::find(stock, own)}, indexer.topk),
                      std::back_inserter(lists));
    lists.push_back(own);
    lists.resize((line + 1) * (indexer.topk + 1), -1);
  }
  d.list("regions", {std::ssize(queries), indexer.heads.groups, indexer.topk + 1}, lists);

  Positions cached;
  for (const Index id : stock) {
    for (Index token = 0; token < region; ++token) cached.push_back(id * region + token);
  }
  return {d, queries, cached, paging};
}

using Staging = Scene (*)(Draft&, const Positions&, const Paging&);

/// What both kinds of attention must get right.
Blueprints common_blueprints(const char* op, Staging stage) {
  // clang-format off
  Blueprints all{
    {op, "first-tokens", "fewer keys than any tile holds, and later keys already in the cache", [=](Draft& d) {
       stage(d, position_range(0, 19), {}); }},
    {op, "tile-edges", "positions around multiples of 64", [=](Draft& d) {
       stage(d, {63, 64, 65, 127, 128, 129}, {}).aim_at({0, -1, 1, 2}); }},
    {op, "long-positions", "the last positions of the context, with all the keys that a query can have", [=](Draft& d) {
       const Index end = d.config.max_positions;
       stage(d, {end - 10, end - 1}, {}); }, stage == sparse ? Sizes::both_quick : Sizes::both},
    {op, "score-range", "scores that are all zero, and ones whose exponential overflows", [=](Draft& d) {
       stage(d, {150, 151, 152}, {});
       scale_rows(d["q"], {0, 8, 40}); }},
    {op, "paged", "pages in no order", [=](Draft& d) { stage(d, {200, 330}, {.shuffled = true}); }},
  };
  // clang-format on
  const std::pair<int, const char*> limits[] = {
      {2, "2^31 bytes"}, {4, "2^32 bytes and 2^31 elements"}, {8, "2^32 elements"}};
  for (const auto& [gibibytes, limit] : limits) {
    const Paging paging{.boundary_bytes = Index{gibibytes} << 30};
    all.push_back({op, fmt::format("offsets-{}gib", gibibytes),
                   fmt::format("pages past {} in the pool, where a 32-bit offset wraps", limit),
                   [=](Draft& d) {
                     stage(d, {140, 290}, paging);
                   },
                   stage == sparse ? Sizes::real_quick : Sizes::real});
  }
  return all;
}

}  // namespace

Blueprints attention_blueprints() {
  // clang-format off
  Blueprints all{
    {"sliding-attention", "window-edges", "heads that favour the keys just inside and outside the window", [](Draft& d) {
       const Index window = d.config.window;
       sliding(d, {window - 2, window - 1, window, window + 1, window + 77}).aim_at({window - 1, window, 0, -1}); }},
    {"sparse-attention", "region-edges", "each place in a region, with heads that favour the own and the next key", [](Draft& d) {
       const Index region = d.config.indexer.region;
       sparse(d, position_range(9 * region - 1, 10 * region + 1)).aim_at({0, -1, 1}); }},
    {"sparse-attention", "past-topk", "the last position at which attention is dense, and later ones", [](Draft& d) {
       const Index dense = (d.config.indexer.topk + 1) * d.config.indexer.region;
       sparse(d, {dense - 1, dense, dense + 40 * d.config.indexer.region + 3}); }},
  };
  // clang-format on
  std::ranges::move(common_blueprints("sliding-attention", sliding), std::back_inserter(all));
  std::ranges::move(common_blueprints("sparse-attention", sparse), std::back_inserter(all));
  return all;
}

}  // namespace step5::vectors
