#include "conformance/noise/sampling.hpp"

#include <numbers>
#include <set>

#include "ref_cpu/base/parallel.hpp"

namespace step5::noise {
namespace {

/// The row whose size departs most from its neighbours', or the first that is not finite. Reading a
/// row costs next to nothing beside judging it.
Index oddest_row(const TraceTap& tap, const Positions& rows) {
  std::vector<double> sizes(rows.size());
  parallel_for(std::ssize(rows), [&](Index i) {
    const Rows row = tap.read({rows[i]});
    sizes[i] = std::log(std::inner_product(row[0].begin(), row[0].end(), row[0].begin(), 0x1p-126));
  });
  const auto oddness = [&](Index i) {
    if (!std::isfinite(sizes[i])) return HUGE_VAL;
    // A trained model's first row is odd as a rule, and is judged anyway.
    if (i == 0) return 0.0;
    const double next = sizes[i + 1 < std::ssize(rows) ? i + 1 : i - 1];
    return std::min(std::abs(sizes[i] - sizes[i - 1]), std::abs(sizes[i] - next));
  };
  return rows[std::ranges::max(position_range(0, std::ssize(rows)), {}, oddness)];
}

/// In order of worth: where engines change paths, and then rows that differ from layer to layer.
Positions telling_rows(const Config& config, TapId id, const Positions& rows, Index oddest,
                       Index count) {
  const bool is_full =
      stage_of(id.tap) == Stage::layers && config.is_sparse(config.layer(id.layer));
  const Index first_to_lose_keys =
      is_full ? (config.indexer.topk + 1) * config.indexer.region : config.window;
  std::set<Index> chosen;
  const auto choose = [&](Index position) {
    const auto found = std::ranges::lower_bound(rows, position);
    if (found != rows.end() && std::ssize(chosen) < count) chosen.insert(*found);
  };
  for (const Index position : {oddest, rows.back(), first_to_lose_keys, rows.front()})
    choose(position);
  // Multiples of the golden ratio fill the sequence evenly, in one layer and over all of them.
  for (Index i = (depth_of(config, id.layer) + 1) * count; std::ssize(chosen) < count; ++i) {
    const double share = std::fmod(static_cast<double>(i) * std::numbers::phi, 1.0);
    choose(rows[static_cast<Index>(share * static_cast<double>(rows.size()))]);
  }
  return {chosen.begin(), chosen.end()};
}

}  // namespace

Demand sampled(const Evidence& evidence, const Demand& targets, Index count) {
  Demand chosen;
  std::map<std::pair<Index, Positions>, Positions> by_layer;
  // A layer's last tap is the one that all its faults reach.
  for (const auto& [node, rows] : std::vector(targets.rbegin(), targets.rend())) {
    chosen[node] = rows;
    if (std::ssize(rows) <= count) continue;
    const TapId id = evidence.graph()[node].id;
    Positions& few = by_layer[{id.layer, rows}];
    if (few.empty()) {
      few = telling_rows(evidence.graph().model().config, id, rows,
                         oddest_row(*evidence.tap(node), rows), count);
      evidence.trace().release_pages();
    }
    chosen[node] = few;
  }
  return chosen;
}

}  // namespace step5::noise
