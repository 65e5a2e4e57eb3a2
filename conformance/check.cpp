#include "conformance/check.hpp"

#include "conformance/profile/draft.hpp"
#include "conformance/profile/leeway.hpp"
#include "conformance/replay/causes.hpp"
#include "conformance/replay/coverage.hpp"
#include "conformance/replay/drift.hpp"
#include "conformance/replay/pattern.hpp"
#include "conformance/replay/rerun.hpp"
#include "conformance/weights/weight_error.hpp"
#include "ref_cpu/checkpoint/overlay.hpp"

namespace step5 {
namespace {

using oracle::Tolerance;
using Flaw = RowScore::Flaw;

Demand targets_of(const Evidence& evidence, const CheckOptions& options) {
  Demand targets;
  for (NodeId node = 0; node < evidence.graph().size(); ++node) {
    const Index layer = evidence.graph()[node].id.layer;
    if (options.layers && !std::ranges::binary_search(*options.layers, layer)) continue;
    Positions rows = options.fills_gaps ? evidence.known(node) : evidence.rows_with_inputs(node);
    if (!rows.empty()) targets[node] = std::move(rows);
  }
  if (!targets.empty()) return targets;
  throw InputError("{}: has nothing to check{}, expected at least one tap{}",
                   evidence.trace().path().string(),
                   options.layers ? " in layer " + ranges_text(*options.layers) : "",
                   options.fills_gaps ? "" : " with its inputs");
}

/// Takes the rows that lack a weight out of the targets.
void leave_out(const WeightNeeds& needs, const Evidence& evidence, Demand& targets) {
  for (const auto& [node, rows] : needs.unchecked) {
    targets[node] = without(targets[node], rows);
    if (targets[node].empty()) targets.erase(node);
  }
  if (!targets.empty()) return;
  const auto& [node, weight] = *needs.wanting.begin();
  throw InputError("{}: no tap has its weights, expected {} for {}; --list-weights names them all",
                   evidence.trace().path().string(), weight, evidence.tap(node)->name());
}

/// It takes no weight to see a NaN.
std::optional<Finding> non_finite_in(const Evidence& evidence, const Demand& rows) {
  for (const auto& [node, positions] : rows) {
    if (evidence.graph()[node].recipe.is_choice()) continue;
    for (const Index position : positions) {
      if (evidence.usable_rows(node, {position}).size() > 0) continue;
      return Finding{.id = evidence.graph()[node].id,
                     .tap = evidence.tap(node)->name(),
                     .possible = {Verdict::wrong},
                     .positions = {position},
                     .expected = NAN,
                     .found = NAN,
                     .detail = "a value is not finite",
                     .replayed_from = {"nothing: a weight is missing"}};
    }
  }
  return std::nullopt;
}

void report_skipped(const WeightNeeds& needs, const Evidence& evidence, Report& report) {
  for (const auto& [node, rows] : needs.unchecked) {
    report.skipped.push_back({evidence.graph()[node].id, evidence.tap(node)->name(),
                              std::ssize(rows), needs.wanting.at(node)});
  }
  for (const NeededWeight& weight : needs.weights) {
    if (!weight.is_at_hand) report.missing_weights.push_back(weight.name());
  }
}

void add_finding(const Finding& finding, Report& report) {
  report.findings.insert(std::ranges::lower_bound(report.findings, finding.id, {}, &Finding::id),
                         finding);
  auto tap = std::ranges::lower_bound(report.taps, finding.id, {}, &TapResult::id);
  if (tap == report.taps.end() || tap->id != finding.id)
    tap = report.taps.insert(tap, {finding.id, finding.tap});
  tap->verdict = report.verdict = Verdict::wrong;
}

class Checker {
 public:
  Checker(const Evidence& evidence, const Demand& targets, const Profile& profile, Report& report)
      : evidence_(evidence),
        leeway_(leeway_of(evidence.graph(), profile)),
        replay_(evidence, targets),
        causes_(replay_),
        coverage_(replay_),
        report_(report) {}

  void accept_exact(NodeId node, const Positions& rows, bool with_coverage) {
    report_.taps.push_back(result_for(node, rows));
    // Coverage replays only rows whose inputs are in the trace, so it needs no gap filled.
    if (with_coverage) coverage_.add(node);
  }

  void judge_tap(NodeId node, const Positions& rows, bool with_coverage) {
    replay_.advance_to(node);
    Judgement judgement = judge(replay_, node, rows, {});
    // Coverage supposes one fault at a time, so it cannot also follow the port's leeway.
    if (!judgement.failing.empty() && try_leeway(node, rows, judgement)) with_coverage = false;
    const bool only_inherits = drop_inherited_non_finite(judgement) && judgement.failing.empty();

    TapResult result = result_for(node, rows);
    const Tally total = judgement.total();
    result.verdict = only_inherits ? Verdict::wrong : Verdict::conformant;
    result.relative_error = total.relative_error();
    result.share_differing = total.elements > 0 ? total.misses / total.elements : 0;
    result.flips = static_cast<Index>(total.flips);
    result.region_flips = static_cast<Index>(total.region_flips);
    if (!judgement.failing.empty()) {
      report_.findings.push_back(diagnose(node, judgement));
      result.verdict = report_.findings.back().verdict;
    }
    report_.taps.push_back(result);
    report_.verdict = std::max(report_.verdict, result.verdict);
    if (with_coverage && judgement.failing.empty() && report_.verdict != Verdict::wrong) {
      coverage_.add(node);
    }
  }

  const Coverage& coverage() const { return coverage_; }

 private:
  TapResult result_for(NodeId node, const Positions& rows) const {
    return {.id = evidence_.graph()[node].id,
            .tap = evidence_.tap(node)->name(),
            .rows = std::ssize(rows),
            .across_gap = evidence_.rows_with_inputs(node, rows) != rows};
  }

  bool try_leeway(NodeId node, const Positions& rows, Judgement& judgement) {
    const Demand gaps = evidence_.gaps_before(node, rows);
    for (auto& [variant, remark] : leeway_) {
      if (!replay_.is_touched(node, gaps, variant)) continue;
      try {
        Judgement other = judge(replay_, node, rows, {&variant});
        // A local fault must not look as if it were everywhere, so the better fit stands.
        if (2 * other.failing.size() > judgement.failing.size()) continue;
        judgement = std::move(other);
      } catch (const MissingWeight&) {
        continue;  // that way leads to an expert which the port did not give
      }
      if (!remark.empty()) report_.warnings.push_back(std::exchange(remark, ""));
      return true;
    }
    return false;
  }

  /// A NaN spreads to every later tap and position. Only its first appearance is a finding.
  bool drop_inherited_non_finite(Judgement& judgement) {
    const auto is_non_finite = [&](Index position) {
      return judgement.rows.at(position).flaw == Flaw::not_finite;
    };
    if (saw_non_finite_) return std::erase_if(judgement.failing, is_non_finite) > 0;
    saw_non_finite_ = std::ranges::any_of(judgement.failing, is_non_finite);
    return false;
  }

  /// Whether other roundings, and nothing else, could explain the failure.
  bool is_imprecision(NodeId node, const Judgement& failure) {
    const auto is_structural = [&](Index position) {
      const RowScore& row = failure.rows.at(position);
      return row.is_local || row.flaw == Flaw::not_finite || row.flaw == Flaw::invalid_choice;
    };
    if (std::ranges::any_of(failure.failing, is_structural)) return false;
    const std::optional<double> factor = failure.total(failure.failing).constant_factor();
    if (factor && std::abs(*factor - 1) > oracle::bf16.step(1)) return false;
    const Scenario loose{.tolerance = Tolerance::approximate, .doubts_all_choices = true};
    return compare(replay_, node, failure.failing, loose).failing.empty();
  }

  Finding diagnose(NodeId node, const Judgement& failure) {
    const bool across_gap = evidence_.rows_with_inputs(node, failure.failing) != failure.failing;
    Finding finding = describe(replay_, node, failure);
    CauseFinder::Explanation found;
    if (failure.rows.at(failure.failing.front()).flaw != Flaw::not_finite) {
      found = causes_.explain(node, failure, Tolerance::conformant);
    }
    if (!found.causes.empty()) {
      finding.verdict = found.causes.front()->verdict;
      for (const Fault* fault : found.on_top_of)
        finding.verdict = std::max(finding.verdict, fault->verdict);
    } else if (is_imprecision(node, failure)) {
      finding.verdict = Verdict::approximate;
    } else {
      found = causes_.explain(node, failure, Tolerance::approximate);
    }
    finding.causes = found.causes;
    finding.on_top_of = found.on_top_of;
    finding.possible = {finding.verdict};
    if (across_gap && finding.verdict == Verdict::approximate)
      finding.possible.push_back(Verdict::wrong);

    if (report_.taps.empty() && finding.causes.empty() && is_unrelated(failure.total())) {
      report_.warnings.push_back(fmt::format(
          "the first tap, {}, is unrelated to this model's: the trace is probably from another "
          "model, seed or list of tokens{}",
          finding.tap, across_gap ? ", or a gross fault comes before it" : ""));
    }
    return finding;
  }

  const Evidence& evidence_;
  std::vector<Leeway> leeway_;
  Replay replay_;
  CauseFinder causes_;
  Coverage coverage_;
  Report& report_;
  bool saw_non_finite_ = false;
};

}  // namespace

Report check(const Model& model, const Trace& trace, const CheckOptions& options) {
  const Graph graph = options.profile.graph(model, std::ssize(trace.tokens()));
  Evidence evidence(graph, trace);
  Demand targets = targets_of(evidence, options);
  Report report{.model = model.name,
                .trace = trace.path().string(),
                .tokens = graph.tokens(),
                .model_layers = std::ssize(model.layers),
                .warnings = trace.warnings(),
                .profile = options.profile.name,
                .declared = declarations(options.profile)};
  for (const auto& [fault, form] : options.profile.accepted) {
    if (fault->verdict != Verdict::wrong) continue;
    report.warnings.push_back(fmt::format(
        "the profile accepts {}, which is another function than the model's", fault->id));
  }

  const Overlay* overlay = overlay_of(model);
  const WeightNeeds needs = overlay != nullptr ? weight_needs(evidence, targets) : WeightNeeds{};
  if (overlay != nullptr) {
    report.weights = overlay->path().string();
    std::ranges::copy(overlay->warnings(), std::back_inserter(report.warnings));
    leave_out(needs, evidence, targets);
    evidence.set_unchecked(needs.unchecked);
    report_skipped(needs, evidence, report);
  }
  const std::optional<Finding> unchecked_nan = non_finite_in(evidence, needs.unchecked);
  // What follows a NaN would be replayed from before it, through the missing weight.
  if (unchecked_nan)
    targets.erase(targets.upper_bound(graph.find(unchecked_nan->id)), targets.end());

  const NodeId inexact = options.tries_exact ? first_inexact(evidence, targets) : 0;
  Checker checker(evidence, {targets.lower_bound(inexact), targets.end()}, options.profile, report);
  for (const auto& [node, rows] : targets) {
    try {
      node < inexact ? checker.accept_exact(node, rows, options.coverage)
                     : checker.judge_tap(node, rows, options.coverage);
    } catch (const MissingWeight&) {
      // Rows that are not finite, or no valid choice, are filled as gaps, which takes more weights.
      if (report.verdict != Verdict::wrong) throw;
      report.skipped.push_back(
          {graph[node].id, evidence.tap(node)->name(), std::ssize(rows), "a usable input"});
    }
    if (options.fail_fast && report.verdict == Verdict::wrong) break;
  }
  if (unchecked_nan) add_finding(*unchecked_nan, report);
  if (overlay != nullptr && overlay->base() != nullptr) {
    const Graph original = options.profile.graph(*overlay->base(), graph.tokens());
    measure_weight_error(evidence, original, targets, needs, report);
  }
  if (options.coverage && report.verdict != Verdict::wrong) {
    report.blind_spots = checker.coverage().blind_spots();
  }
  if (options.drift) report.drift = measure_drift(evidence, targets);
  return report;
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
  if (overlay_of(model) != nullptr) leave_out(weight_needs(evidence, targets), evidence, targets);
  return draft_from_rows(model, trace, targets, options.profile);
}

}  // namespace step5
