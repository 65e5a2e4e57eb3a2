#include "conformance/check.hpp"

#include "conformance/diagnosis/checker.hpp"
#include "conformance/diagnosis/drift.hpp"
#include "conformance/noise/cost.hpp"
#include "conformance/noise/freedom_fit.hpp"
#include "conformance/noise/sampling.hpp"
#include "conformance/profile/draft.hpp"
#include "conformance/replay/rerun.hpp"
#include "conformance/weights/conversion.hpp"
#include "conformance/weights/skipping.hpp"
#include "conformance/weights/weight_error.hpp"
#include "ref_cpu/checkpoint/overlay.hpp"

namespace step5 {
namespace {

Demand all_targets(const Evidence& evidence, const CheckOptions& options) {
  Demand targets;
  for (NodeId node = 0; node < evidence.graph().size(); ++node) {
    const Index layer = evidence.graph()[node].id.layer;
    if (options.layers && !std::ranges::binary_search(*options.layers, layer)) continue;
    Positions rows = options.fills_gaps ? evidence.known(node) : evidence.rows_with_inputs(node);
    if (!rows.empty()) targets[node] = std::move(rows);
  }
  if (options.sample) targets = noise::sampled(evidence, targets, *options.sample);
  if (!targets.empty()) return targets;
  throw InputError(
      "{}: has nothing to check{}, expected at least one tap{}", evidence.trace().path().string(),
      options.layers
          ? " in layer " + ranges_text(depths_of(evidence.graph().model().config, *options.layers))
          : "",
      options.fills_gaps ? "" : " with its inputs");
}

/// The rows of the chosen layers that --no-gaps or a sample leaves out. They fall to the first
/// shard.
Demand left_out(const Evidence& evidence, const CheckOptions& options) {
  if ((options.fills_gaps && !options.sample) || (options.shard && options.shard->index > 0))
    return {};
  Demand rest = all_targets(evidence, {.layers = options.layers});
  for (const auto& [node, rows] : all_targets(evidence, options))
    rest[node] = without(rest[node], rows);
  std::erase_if(rest, [](const auto& entry) { return entry.second.empty(); });
  return rest;
}

/// A sample is reported as a whole.
void report_left_out(const Evidence& evidence, const Demand& rest, Report& report) {
  for (const auto& [node, rows] : rest) {
    const Index count = std::ssize(without(rows, evidence.rows_with_inputs(node)));
    if (count == 0) continue;
    report.skipped.push_back(
        {evidence.graph()[node].id, evidence.tap(node)->name(), count, "its inputs"});
  }
}

Demand targets_of(const Evidence& evidence, const CheckOptions& options) {
  const Demand all = all_targets(evidence, options);
  return options.shard ? share_of(evidence, all, *options.shard) : all;
}

/// The span's taps from the first that differs from the project's own arithmetic.
Demand inexact_in(const Evidence& evidence, const Demand& span, const CheckOptions& options) {
  if (!options.tries_exact) return span;
  return {span.lower_bound(first_inexact(evidence, span, options.evaluator)), span.end()};
}

Report blank_report(const Evidence& evidence, const CheckOptions& options) {
  const Model& model = evidence.graph().model();
  Report report{.model = model.name,
                .trace = evidence.trace().path().string(),
                .tokens = evidence.graph().tokens(),
                .model_layers = std::ssize(model.layers),
                .warnings = evidence.trace().warnings(),
                .profile = options.profile.name,
                .declared = declarations(options.profile),
                .sample = options.sample};
  std::ranges::copy(warnings_about(model.config), std::back_inserter(report.warnings));
  for (const auto& [fault, form] : options.profile.accepted) {
    if (fault->verdict != Verdict::wrong) continue;
    report.warnings.push_back(fmt::format(
        "the profile accepts {}, which is another function than the model's", fault->id));
  }
  if (const Overlay* overlay = overlay_of(model)) {
    report.weights = overlay->path().string();
    std::ranges::copy(overlay->warnings(), std::back_inserter(report.warnings));
  }
  if (options.shard)
    report.part = {*options.shard, fingerprint(evidence, all_targets(evidence, options))};
  return report;
}

void fail_implausible_weights(const Graph& graph, const WeightNeeds& needs, Report& report) {
  for (const WeightError& error : report.weight_errors) {
    if (!error.is_implausible) continue;
    const NodeId node =
        std::ranges::find(needs.weights, error.tensor, &NeededWeight::tensor)->first_use;
    insert_finding(finding_for(error, graph[node].id), report);
  }
}

/// Returns the coverage's trials, if it was asked for.
std::vector<FaultTrial> judge_all(const Evidence& evidence, const Demand& targets,
                                  const CheckOptions& options, Report& report) {
  Checker checker(evidence, {}, options.profile, report, options.machine);
  if (options.layers) checker.set_layers(*options.layers);
  if (options.resumes != nullptr) checker.resume(*options.resumes);
  const auto first = targets.lower_bound(options.resumes != nullptr ? options.resumes->next : 0);
  Index done = std::distance(targets.begin(), first);
  const auto is_stopped = [&] { return options.fail_fast && report.verdict == Verdict::wrong; };

  for (const Demand& span : independent_spans(evidence, {first, targets.end()})) {
    if (is_stopped()) break;
    const Demand inexact = inexact_in(evidence, span, options);
    checker.expect(inexact);
    for (const auto& [node, rows] : span) {
      if (is_stopped()) break;
      const TapId id = evidence.graph()[node].id;
      if (options.on_tap) options.on_tap(id.name(), done++, std::ssize(targets));
      try {
        inexact.contains(node)
            ? checker.judge_tap(node, rows, options.coverage)
            : checker.accept_exact(node, rows,
                                   options.coverage && report.verdict != Verdict::wrong);
      } catch (const MissingWeight&) {
        // Rows that are not finite, or no valid choice, are filled as gaps, which takes more
        // weights.
        if (report.verdict != Verdict::wrong) throw;
        report.skipped.push_back(
            {id, evidence.tap(node)->name(), std::ssize(rows), "a usable input"});
      }
    }
    if (options.on_progress) options.on_progress(checker.progress(span.rbegin()->first + 1));
  }
  return options.coverage ? checker.coverage().trials() : std::vector<FaultTrial>();
}

noise::FreedomFit freedoms_in(const Model& model, const Trace& trace, const CheckOptions& options) {
  if (!model.config.is_tower() && model.stages.empty()) return {};
  const Graph graph = options.profile.graph(model, std::ssize(trace.tokens()));
  const Evidence evidence(graph, trace);
  return noise::fit_freedoms(evidence, targets_of(evidence, options), options.machine);
}

}  // namespace

Report check(const Model& model, const Trace& trace, const CheckOptions& given) {
  const noise::FreedomFit fit = freedoms_in(model, trace, given);
  CheckOptions options = given;
  options.profile.freedoms = fit.freedoms;
  const Graph graph = options.profile.graph(model, std::ssize(trace.tokens()));
  Evidence evidence(graph, trace);
  Report report = blank_report(evidence, options);
  report.freedoms = fit.remarks;

  const Overlay* overlay = overlay_of(model);
  Demand targets = targets_of(evidence, options);
  const Demand unjudged = left_out(evidence, options);
  if (!options.fills_gaps) report_left_out(evidence, unjudged, report);
  const WeightNeeds needs = overlay != nullptr ? weight_needs(evidence, targets) : WeightNeeds{};
  targets = without_skipped(needs, targets);
  if (targets.empty() && !options.shard) refuse_all_skipped(needs, evidence);
  evidence.set_unchecked(needs.unchecked);
  report_skipped(needs, evidence, report);
  const std::optional<Finding> skipped_nan = non_finite_in(evidence, needs.unchecked);
  // What follows a NaN would be replayed from before it, through the missing weight.
  if (skipped_nan) targets.erase(targets.upper_bound(graph.find(skipped_nan->id)), targets.end());

  const std::vector<FaultTrial> trials = judge_all(evidence, targets, options, report);
  if (skipped_nan) insert_finding(*skipped_nan, report);
  if (std::ranges::none_of(report.findings, &Finding::is_non_finite)) {
    if (const std::optional<Finding> nan = non_finite_in(evidence, unjudged))
      insert_finding(*nan, report);
  }
  if (overlay != nullptr && overlay->base() != nullptr) {
    const Graph original = options.profile.graph(*overlay->base(), graph.tokens());
    measure_weight_error(evidence, original, targets, needs, report, options.profile);
    if (!options.trusts_weights) fail_implausible_weights(graph, needs, report);
  }
  if (options.drift) report.drift = measure_drift(evidence, targets, options.evaluator);
  if (report.part) {
    report.part->trials = trials;
  } else {
    conclude(report, trials);
  }
  return report;
}

double estimated_seconds(const Model& model, const Trace& trace, const CheckOptions& options) {
  const Graph graph = options.profile.graph(model, std::ssize(trace.tokens()));
  const Evidence evidence(graph, trace);
  Demand targets = targets_of(evidence, options);
  if (options.resumes != nullptr) {
    targets.erase(targets.begin(), targets.lower_bound(options.resumes->next));
  }
  return noise::seconds_for(evidence, targets, options.machine);
}

std::vector<NeededWeight> weights_needed(const Model& model, const Trace& trace,
                                         const CheckOptions& options) {
  const Graph graph = options.profile.graph(model, std::ssize(trace.tokens()));
  const Evidence evidence(graph, trace);
  return weight_needs(evidence, targets_of(evidence, options)).weights;
}

Profile draft_profile(const Model& model, const Trace& trace, const CheckOptions& options) {
  const Graph graph = options.profile.graph(model, std::ssize(trace.tokens()));
  const Evidence evidence(graph, trace);
  Demand targets = targets_of(evidence, options);
  if (overlay_of(model) != nullptr)
    targets = without_skipped(weight_needs(evidence, targets), targets);
  Profile start = options.profile;
  start.freedoms = freedoms_in(model, trace, options).freedoms;
  Profile draft = draft_from_rows(model, trace, targets, start);
  draft.freedoms = {};
  return draft;
}

}  // namespace step5
