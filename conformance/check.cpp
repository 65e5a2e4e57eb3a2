#include "conformance/check.hpp"

#include "conformance/replay/causes.hpp"
#include "conformance/replay/coverage.hpp"
#include "conformance/replay/drift.hpp"
#include "conformance/replay/pattern.hpp"
#include "conformance/replay/rerun.hpp"
#include "ref_cpu/base/error.hpp"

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

class Checker {
 public:
  Checker(const Evidence& evidence, const Demand& targets, Report& report)
      : evidence_(evidence),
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
    if (failure.rows.at(failure.failing.front()).flaw != Flaw::not_finite) {
      finding.causes = causes_.explain(node, failure, Tolerance::conformant);
    }
    if (!finding.causes.empty()) {
      finding.verdict = finding.causes.front()->verdict;
    } else if (is_imprecision(node, failure)) {
      finding.verdict = Verdict::approximate;
    } else if (!across_gap) {
      finding.causes = causes_.explain(node, failure, Tolerance::approximate);
    }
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
  Replay replay_;
  CauseFinder causes_;
  Coverage coverage_;
  Report& report_;
  bool saw_non_finite_ = false;
};

}  // namespace

Report check(const Model& model, const Trace& trace, const CheckOptions& options) {
  const Graph graph(model, std::ssize(trace.tokens()));
  const Evidence evidence(graph, trace);
  const Demand targets = targets_of(evidence, options);
  const NodeId inexact = options.tries_exact ? first_inexact(evidence, targets) : 0;

  Report report{.model = model.name,
                .trace = trace.path().string(),
                .tokens = graph.tokens(),
                .model_layers = std::ssize(model.layers),
                .warnings = trace.warnings()};
  Checker checker(evidence, {targets.lower_bound(inexact), targets.end()}, report);
  for (const auto& [node, rows] : targets) {
    node < inexact ? checker.accept_exact(node, rows, options.coverage)
                   : checker.judge_tap(node, rows, options.coverage);
    if (options.fail_fast && report.verdict == Verdict::wrong) break;
  }
  if (options.coverage && report.verdict != Verdict::wrong) {
    report.blind_spots = checker.coverage().blind_spots();
  }
  if (options.drift) report.drift = measure_drift(evidence, targets);
  return report;
}

}  // namespace step5
