#include "conformance/diagnosis/checker.hpp"

#include "conformance/diagnosis/readings.hpp"
#include "conformance/diagnosis/replayed_op.hpp"
#include "conformance/noise/gap_judge.hpp"
#include "conformance/noise/projector.hpp"
#include "conformance/report/pattern.hpp"
#include "ref_cpu/checkpoint/overlay.hpp"

namespace step5 {

using Flaw = RowScore::Flaw;

namespace {

/// A tap has one finding: the earliest of the worst class, with the rows of all in that class.
Finding gravest_of(const std::vector<Finding>& findings) {
  Finding gravest = std::ranges::max(findings, {}, [](const Finding& each) {
    return std::pair(each.verdict, -each.positions.front());
  });
  for (const Finding& other : findings) {
    if (other.verdict != gravest.verdict) continue;
    gravest.positions = united(gravest.positions, other.positions);
    gravest.is_non_finite &= other.is_non_finite;
  }
  return gravest;
}

/// Any small change of the router's scores turns the closest choices. So a cause that rests on one
/// or two of them is withdrawn if the experts' weights then show a change that it would not make.
void withdraw_faint_cause(std::vector<Finding>& findings) {
  if (findings.size() < 2) return;
  const Finding& weights = findings.back();
  Finding& choice = findings.end()[-2];
  if (weights.id.tap == Tap::router_weights && weights.causes.empty() &&
      choice.id == TapId{weights.id.layer, Tap::router_ids} && choice.verdict != Verdict::wrong &&
      choice.positions.size() <= 2) {
    choice.causes.clear();
  }
}

}  // namespace

Checker::Checker(const Evidence& evidence, const Demand& targets, const Profile& profile,
                 Report& report, std::shared_ptr<fp32::Machine> machine)
    : evidence_(evidence),
      permitted_(permitted_variants(evidence.graph(), profile)),
      bench_(std::make_unique<noise::Workbench>(std::move(machine))),
      replay_(evidence, {}, noise::projector_on(*bench_)),
      coverage_(replay_),
      gaps_(std::make_unique<noise::GapJudge>(evidence, *bench_)),
      report_(report) {
  expect(targets);
}

Checker::~Checker() = default;

void Checker::expect(const Demand& targets) {
  Demand by_bounds;
  Demand by_noise;
  for (const auto& [node, rows] : targets) {
    const Positions far = far_rows(node, rows);
    if (!far.empty()) by_noise[node] = far;
    if (far != rows) by_bounds[node] = without(rows, far);
  }
  replay_.expect(by_bounds);
  gaps_->expect(by_noise);
}

void Checker::enter_layer_of(NodeId node) {
  const Index layer = evidence_.graph()[node].id.layer;
  if (std::exchange(layer_, layer) == layer) return;
  bench_->drop_weights();
  evidence_.graph().model().source->release_pages();
  evidence_.trace().release_pages();
}

Positions Checker::far_rows(NodeId node, const Positions& rows) const {
  const Positions indirect = without(rows, evidence_.rows_with_inputs(node, rows));
  return !indirect.empty() && noise::is_far(evidence_, node, indirect) ? indirect : Positions();
}

/// Work that only adds to the coverage is done there. Every shard must agree on where that is.
bool Checker::is_first_of_its_kind(NodeId node) const {
  const Model& model = evidence_.graph().model();
  const auto [layer, tap] = evidence_.graph()[node].id;
  if (evidence_.graph()[node].stage != Stage::layers) return true;
  const auto kind = [&](Index of) {
    const LayerConfig& config = model.config.layers[of];
    return std::tuple(config.full_attention, config.moe, model.layers[of].experts.gate.is_fp8());
  };
  return std::ranges::none_of(layers_.value_or(position_range(0, layer)),
                              [&, layer = layer, tap = tap](Index earlier) {
                                return earlier < layer && kind(earlier) == kind(layer) &&
                                       evidence_.trace().find({earlier, tap}) != nullptr;
                              });
}

void Checker::accept_exact(NodeId node, const Positions& rows, bool with_coverage) {
  enter_layer_of(node);
  report_.taps.push_back(result_for(node, rows));
  if (!with_coverage) return;
  coverage_.add(node, rows);
  // It is not worth running the earlier layers again for rows that the trace lacks there.
  const Positions far = far_rows(node, rows);
  if (far.empty() || !is_first_of_its_kind(node)) return;
  const Graph& graph = evidence_.graph();
  const Demand gaps = evidence_.gaps_before(node, far);
  const auto earliest = gaps.lower_bound(graph.start_of_layer(0));
  if (earliest != gaps.end() && graph[earliest->first].id.layer < graph[node].id.layer) return;
  const std::vector<const Fault*> open = coverage_.open_faults();
  coverage_.add_across_gap(node, far, gaps_->ruled_out_by_bits(node, far, open), open);
}

void Checker::judge_tap(NodeId node, const Positions& rows, bool with_coverage) {
  enter_layer_of(node);
  with_coverage &= report_.verdict != Verdict::wrong;
  const Positions far = far_rows(node, rows);
  Outcome outcome;
  if (far != rows) judge_by_bounds(node, without(rows, far), with_coverage, outcome);
  if (!far.empty()) judge_by_noise(node, far, with_coverage, outcome);

  TapResult result = result_for(node, rows);
  const Tally& total = outcome.tally;
  result.verdict = Verdict::conformant;
  result.relative_error = total.relative_error();
  result.share_differing = total.elements > 0 ? total.misses / total.elements : 0;
  result.flips = static_cast<Index>(total.flips);
  result.region_flips = static_cast<Index>(total.region_flips);
  result.levels = outcome.levels;
  if (!outcome.findings.empty()) {
    report_.findings.push_back(gravest_of(outcome.findings));
    result.verdict = report_.findings.back().verdict;
    withdraw_faint_cause(report_.findings);
  }
  if (outcome.inherits_non_finite) result.verdict = Verdict::wrong;
  report_.taps.push_back(result);
  report_.verdict = std::max(report_.verdict, result.verdict);
}

void Checker::judge_by_bounds(NodeId node, const Positions& rows, bool with_coverage,
                              Outcome& outcome) {
  replay_.advance_to(node);
  Readings readings = judge_permitted(replay_, node, rows, permitted_);
  Judgement& judgement = readings.judgement;
  for (const auto& [position, way] : readings.taken) note_taken(way);
  outcome.inherits_non_finite = drop_inherited_non_finite(judgement) && judgement.failing.empty();
  outcome.tally += judgement.total();
  for (Positions left = judgement.failing; !left.empty();) {
    const Judgement alike = readings.alike(left.front());
    outcome.findings.push_back(diagnose(node, alike, readings.of(left.front()), with_coverage));
    left = without(left, alike.failing);
  }
  // The last rows look back on the most.
  if (judgement.failing.empty() && with_coverage && !outcome.inherits_non_finite)
    coverage_.add(node, readings.alike(rows.back()).positions(), readings.of(rows.back()));
}

void Checker::judge_by_noise(NodeId node, const Positions& rows, bool with_coverage,
                             Outcome& outcome) {
  std::vector<const Fault*> imprecisions;
  if (with_coverage && is_first_of_its_kind(node)) imprecisions = coverage_.open_faults();
  std::erase_if(imprecisions, [](const Fault* fault) { return fault->verdict == Verdict::wrong; });
  noise::GapJudgement found = gaps_->judge(node, rows, permitted_, imprecisions);
  note_taken(found.permitted);
  outcome.tally += found.tally;
  outcome.levels = found.levels;

  if (found.finding) {
    if (found.is_unrelated) warn_if_first(*found.finding, true);
    outcome.findings.push_back(*found.finding);
  }
  if (found.unusable && found.unusable->is_non_finite && std::exchange(saw_non_finite_, true)) {
    outcome.inherits_non_finite = true;
  } else if (found.unusable) {
    outcome.findings.push_back(*found.unusable);
  } else if (with_coverage && !found.finding) {
    coverage_.add_across_gap(node, rows, found.ruled_out, found.idle);
  }
}

void Checker::note_taken(PermittedVariant* taken) {
  if (taken != nullptr && !taken->remark.empty())
    report_.warnings.push_back(std::exchange(taken->remark, ""));
}

void Checker::warn_if_first(const Finding& finding, bool across_gap) {
  const bool is_first = report_.taps.empty() && (!report_.part || report_.part->shard.index == 0);
  if (!is_first || !finding.causes.empty()) return;
  report_.warnings.push_back(fmt::format(
      "the first tap, {}, is unrelated to this model's: the trace is probably from another "
      "model, seed or list of tokens{}",
      finding.tap, across_gap ? ", or a gross fault comes before it" : ""));
}

CheckProgress Checker::progress(NodeId next) const {
  return {next, report_, coverage_.trials(), {}, saw_non_finite_};
}

void Checker::resume(const CheckProgress& progress) {
  const Report& earlier = progress.report;
  report_.verdict = earlier.verdict;
  report_.findings = earlier.findings;
  report_.taps = earlier.taps;
  report_.skipped = earlier.skipped;
  for (PermittedVariant& way : permitted_) {
    if (std::ranges::count(earlier.warnings, way.remark) > 0) way.remark.clear();
  }
  report_.warnings = earlier.warnings;
  coverage_.resume(progress.trials);
  saw_non_finite_ = progress.saw_non_finite;
}

TapResult Checker::result_for(NodeId node, const Positions& rows) const {
  return {.id = evidence_.graph()[node].id,
          .tap = evidence_.tap(node)->name(),
          .rows = std::ssize(rows),
          .across_gap = evidence_.rows_with_inputs(node, rows) != rows};
}

/// A NaN spreads to every later tap and position. Only its first appearance is a finding.
bool Checker::drop_inherited_non_finite(Judgement& judgement) {
  const auto is_non_finite = [&](Index position) {
    return judgement.rows.at(position).flaw == Flaw::not_finite;
  };
  if (saw_non_finite_) return std::erase_if(judgement.failing, is_non_finite) > 0;
  saw_non_finite_ = std::ranges::any_of(judgement.failing, is_non_finite);
  return false;
}

Finding Checker::diagnose(NodeId node, const Judgement& failure, const Variant* reading,
                          bool with_coverage) {
  const Explanation explained = explain(ReplayedOp(replay_, node, reading), failure);
  const Positions& rows = explained.failure.failing;
  Finding finding = describe(replay_, node, explained.failure);
  finding.is_non_finite = std::ranges::all_of(
      rows, [&](Index position) { return failure.rows.at(position).flaw == Flaw::not_finite; });
  finding.verdict = explained.verdict;
  finding.causes = explained.found.causes;
  finding.measured = explained.measured;
  finding.on_top_of = explained.found.on_top_of;
  std::ranges::copy(explained.notes, std::back_inserter(finding.pattern));

  const bool across_gap = evidence_.rows_with_inputs(node, rows) != rows;
  finding.possible = {finding.verdict};
  if (across_gap && finding.verdict == Verdict::approximate)
    finding.possible.push_back(Verdict::wrong);
  if (is_unrelated(failure.total())) warn_if_first(finding, across_gap);
  // Rows that pass once a milder cause is supposed still rule out the other faults.
  if (with_coverage && finding.verdict == Verdict::approximate && !finding.causes.empty()) {
    const Variant mild = reading != nullptr ? together({reading, &explained.found.supposed})
                                            : explained.found.supposed;
    if (compare(replay_, node, failure.positions(), {&mild}).failing.empty())
      coverage_.add(node, failure.positions(), &mild);
  }
  return finding;
}

}  // namespace step5
