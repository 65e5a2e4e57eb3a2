#include "conformance/diagnosis/coverage.hpp"

#include "conformance/noise/gap.hpp"
#include "ref_cpu/checkpoint/overlay.hpp"

namespace step5 {
namespace {

/// Most faults show in any row. Those that need a tie or a large value get more rows and taps.
constexpr Index first_rows = 2;
constexpr Index more_rows = 128;

/// The inputs and gaps of one try, at most: about 400 MB of estimates.
constexpr Index affordable_elements = Index{1} << 24;

/// What the oracle must read or compute to replay the rows with the fault.
Index elements_behind(const Evidence& evidence, NodeId node, const Positions& rows,
                      const Variant& fault) {
  const Graph& graph = evidence.graph();
  const auto elements = [&](NodeId each, const Positions& positions) {
    if (each == tokens_node) return Index{0};
    return std::ssize(positions) * graph[each].row.width();
  };
  Index total = 0;
  for (Index i = 0; i < std::ssize(graph[node].inputs); ++i) {
    total += elements(graph[node].inputs[i], rows_needed(graph[node].recipe, i, rows));
  }
  if (total > affordable_elements) return total;

  const Positions none;
  const auto known = [&](NodeId each) -> const Positions& {
    return evidence.outruns_storage(each, fault) ? none : evidence.known(each);
  };
  for (const auto& [gap, positions] : graph.gaps_before({{node, rows}}, known)) {
    total += elements(gap, positions);
  }
  return total;
}

void add_sources(const Graph& graph, NodeId node, std::vector<Tap>& taps) {
  for (const NodeId input : graph[node].inputs) {
    if (input == tokens_node) continue;
    const Tap tap = graph[input].id.tap;
    is_move(tap) ? add_sources(graph, input, taps)
                 : taps.push_back(tap == Tap::embed ? Tap::out : tap);
  }
}

/// The tap where the fault is first seen, and that op's inputs.
std::vector<Tap> taps_that_show(const Graph& graph, NodeId node) {
  if (is_move(graph[node].id.tap)) node = graph[node].readers.front();
  std::vector<Tap> taps;
  add_sources(graph, node, taps);
  taps.push_back(graph[node].id.tap);
  return taps;
}

bool is_behind(const Graph& graph, NodeId node, const Demand& gaps, const Fault& fault) {
  const auto is_edited = [&](NodeId each) {
    return fault.variants.front().recipe_for(graph, each).has_value();
  };
  return !gaps.empty() &&
         (is_edited(node) || std::ranges::any_of(gaps, is_edited, &Demand::value_type::first));
}

}  // namespace

Coverage::Coverage(Replay& replay) : replay_(replay) {
  const Graph& graph = replay.evidence().graph();
  for (const Fault& fault : catalogue()) {
    NodeId site = 0;
    while (site < graph.size() && !fault.variants.front().recipe_for(graph, site)) ++site;
    if (site < graph.size()) trials_.push_back({&fault, taps_that_show(graph, site)});
  }
}

void Coverage::add(NodeId node) { add(node, replay_.evidence().checkable(node)); }

void Coverage::add(NodeId node, const Positions& judged, const Variant* reading) {
  const Evidence& evidence = replay_.evidence();
  const Positions direct = evidence.rows_with_inputs(node, judged);
  const Demand gaps = evidence.gaps_before(node, without(judged, direct));
  // Bounds are still sharp across a short gap, such as a scale that is fused with a sum.
  const Graph& graph = evidence.graph();
  const bool is_short = direct.empty() && !gaps.empty() &&
                        graph[gaps.begin()->first].id.layer == graph[node].id.layer &&
                        !noise::is_far(evidence, node, judged);
  const Positions& rows = is_short ? judged : direct;

  for (FaultTrial& trial : trials_) {
    const Variant& variant = trial.fault->variants.front();
    if (trial.ruled_out || trial.ruled_out_across_gap) continue;
    if (rows.empty() && is_behind(graph, node, gaps, *trial.fault)) trial.behind_gap = true;
    if (rows.empty() || !replay_.is_touched(node, is_short ? gaps : Demand(), variant) ||
        trial.tries++ >= FaultTrial::max_tries)
      continue;
    const auto shows_in = [&](Index count) {
      // Later rows look back on more, so they are the ones to leave out.
      for (Positions early = rows; !early.empty(); early.resize(early.size() / 2)) {
        const Positions tried = sample(early, count);
        if (elements_behind(evidence, node, tried, variant) <= affordable_elements) {
          const Variant supposed = reading != nullptr ? together({reading, &variant}) : variant;
          return !compare(replay_, node, tried, {&supposed}).failing.empty();
        }
        trial.too_costly = true;
      }
      return false;
    };
    try {
      trial.ruled_out =
          shows_in(first_rows) || (std::ssize(rows) > first_rows && shows_in(more_rows));
    } catch (const MissingWeight&) {
      trial.lacks_weight = true;
    }
  }
}

void Coverage::add_across_gap(NodeId node, const Positions& rows,
                              const std::vector<const Fault*>& ruled_out,
                              const std::vector<const Fault*>& idle) {
  const Demand gaps = replay_.evidence().gaps_before(node, rows);
  for (FaultTrial& trial : trials_) {
    trial.ruled_out_across_gap |= std::ranges::count(ruled_out, trial.fault) > 0;
    if (!is_behind(replay_.evidence().graph(), node, gaps, *trial.fault)) continue;
    (std::ranges::count(idle, trial.fault) > 0 ? trial.idle_across_gap : trial.behind_gap) = true;
  }
}

std::vector<const Fault*> Coverage::open_faults() const {
  std::vector<const Fault*> faults;
  for (const FaultTrial& trial : trials_) {
    if (!trial.ruled_out_across_gap) faults.push_back(trial.fault);
  }
  return faults;
}

void Coverage::resume(const std::vector<FaultTrial>& earlier) {
  for (FaultTrial& trial : trials_) {
    const auto found = std::ranges::find(earlier, trial.fault, &FaultTrial::fault);
    if (found != earlier.end()) trial = *found;
  }
}

std::vector<BlindSpot> Coverage::blind_spots() const { return blind_spots_of(trials_); }

}  // namespace step5
