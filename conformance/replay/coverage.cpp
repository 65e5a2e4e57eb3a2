#include "conformance/replay/coverage.hpp"

#include "ref_cpu/checkpoint/overlay.hpp"

namespace step5 {
namespace {

/// Most faults show in any row. Those that need a tie or a large value get more rows and taps.
constexpr Index first_rows = 2;
constexpr Index more_rows = 128;
constexpr Index max_tries = 4;

/// The tap where the fault is first seen, and that op's inputs.
std::vector<Tap> taps_that_show(const Graph& graph, NodeId node) {
  std::vector<Tap> taps;
  for (const NodeId input : graph[node].inputs) {
    const Tap tap = graph[input].id.tap;
    taps.push_back(tap == Tap::embed ? Tap::out : tap);
  }
  taps.push_back(graph[node].id.tap);
  return taps;
}

}  // namespace

void Coverage::add(NodeId node) {
  const Evidence& evidence = replay_.evidence();
  const Positions rows = evidence.rows_with_inputs(node);
  const Demand gaps = evidence.gaps_before(node, without(evidence.checkable(node), rows));

  for (const Fault& fault : catalogue()) {
    Progress& progress = progress_[&fault];
    const Variant& variant = fault.variants.front();
    if (progress.ruled_out) continue;
    const auto is_edited = [&](NodeId each) {
      return variant.recipe_for(evidence.graph(), each).has_value();
    };
    if (!gaps.empty() && !progress.behind_gap) {
      progress.behind_gap =
          is_edited(node) || std::ranges::any_of(gaps, is_edited, &Demand::value_type::first);
    }
    if (rows.empty() || !replay_.is_touched(node, {}, variant) || progress.tries++ >= max_tries)
      continue;
    const auto shows_in = [&](Index count) {
      return !compare(replay_, node, sample(rows, count), {&variant}).failing.empty();
    };
    try {
      progress.ruled_out =
          shows_in(first_rows) || (std::ssize(rows) > first_rows && shows_in(more_rows));
    } catch (const MissingWeight&) {
      progress.lacks_weight = true;
    }
  }
}

std::vector<BlindSpot> Coverage::blind_spots() const {
  const Graph& graph = replay_.evidence().graph();
  std::vector<BlindSpot> spots;
  for (const Fault& fault : catalogue()) {
    const auto found = progress_.find(&fault);
    const Progress progress = found == progress_.end() ? Progress{} : found->second;
    NodeId site = 0;
    while (site < graph.size() && !fault.variants.front().recipe_for(graph, site)) ++site;
    if (progress.ruled_out || site == graph.size()) continue;

    if (progress.lacks_weight) {
      spots.push_back({&fault, "it reads a weight that was not given", {}});
    } else if (progress.tries > 0) {
      spots.push_back({&fault, "it changes nothing in the rows tried; add later or more rows", {}});
    } else {
      spots.push_back({&fault,
                       progress.behind_gap ? "it lies behind a gap, where small errors pass"
                                           : "no tap that was checked depends on it",
                       taps_that_show(graph, site)});
    }
  }
  return spots;
}

}  // namespace step5
