// Bisection for a port that is run by hand.
#include <fmt/core.h>

#include "conformance/certify/bisect/bisect.hpp"
#include "conformance/certify/bisect/plan.hpp"
#include "ref_cpu/base/error.hpp"

namespace step5::certify {
namespace {

Observation observe_file(const Model& model, const Path& path, const BisectOptions& options) {
  Observation seen{.model = model, .trace = std::make_shared<Trace>(path, model.config)};
  for (const auto& [id, tap] : seen.trace->taps()) seen.given[id] = tap.positions();
  seen.report = check(model, *seen.trace, options.check);
  seen.finding = shortfall_of(seen.report, options.required, model, *seen.trace, seen.given);
  return seen;
}

/// Those whose output was judged with no gap anywhere before it in the layer.
Positions layers_seen_whole(const Report& report) {
  Positions with_output;
  Positions with_gap;
  for (const TapResult& tap : report.taps) {
    if (tap.id.tap == Tap::out) with_output.push_back(tap.id.layer);
    if (tap.across_gap && !is_history(tap.id.tap)) with_gap = united(with_gap, {tap.id.layer});
  }
  return without(with_output, with_gap);
}

}  // namespace

Bisection bisect_offline(const Model& model, const std::vector<Path>& traces,
                         const BisectOptions& options) {
  Bisection result;
  Sequence next;
  want_layers(next, model.config, {});
  result.next = next;
  if (traces.empty()) return result;

  std::vector<Observation> seen;
  for (const Path& path : traces) {
    const Observation& latest = seen.emplace_back(observe_file(model, path, options));
    if (latest.trace->tokens() != seen.front().trace->tokens()) {
      throw InputError("{}: its tokens differ from those of {}, expected runs of one prompt",
                       path.string(), traces.front().string());
    }
    result.tapped_layers =
        united(result.tapped_layers, depths_of(model.config, layers_seen_whole(latest.report)));
    result.notes.insert(result.notes.end(), latest.report.warnings.begin(),
                        latest.report.warnings.end());
  }
  const Observation& coarse = seen.front();
  const Observation* judged = &seen.back();
  if (const auto change = first_change(*coarse.trace, *judged->trace, next.taps)) {
    result.bypass = bypass_at(*change, model.config);
    result.notes.emplace_back("A port that does not repeat its bits looks the same.");
  }
  // An earlier finding stands until its layer has been seen op by op, with the same bits.
  for (const Observation& earlier : seen) {
    if (judged->finding || !earlier.finding) continue;
    const bool is_cleared =
        !result.bypass && !earlier.gap_before(*earlier.finding).empty() &&
        std::ranges::binary_search(result.tapped_layers,
                                   depth_of(model.config, earlier.finding->id.layer));
    if (!is_cleared) judged = &earlier;
  }

  Positions layers;
  if (judged->finding) {
    result.finding = judged->finding;
    result.unseen = judged->gap_before(*result.finding);
    result.outcome = result.unseen.empty() ? Bisection::Outcome::op : Bisection::Outcome::span;
    if (!result.unseen.empty() && !result.bypass)
      layers = suspect_layers(*judged, options.required);
  } else if (indispensable_gap(*coarse.trace, next, coarse.report.verdict)) {
    return result;
  } else {
    if (coarse.report.verdict != Verdict::exact) {
      layers = layers_of_each_kind(model);
      std::erase_if(layers, [&](Index layer) {
        return std::ranges::binary_search(result.tapped_layers, depth_of(model.config, layer));
      });
    }
    if (layers.empty()) result.outcome = Bisection::Outcome::passed;
  }
  want_layers(next, model.config, layers);
  result.next = layers.empty() ? std::nullopt : std::optional(next);
  return result;
}

}  // namespace step5::certify
