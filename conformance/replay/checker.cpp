#include "conformance/replay/checker.hpp"

#include "conformance/replay/pattern.hpp"
#include "ref_cpu/checkpoint/overlay.hpp"

namespace step5 {

using oracle::Tolerance;
using Flaw = RowScore::Flaw;

Checker::Checker(const Evidence& evidence, const Demand& targets, const Profile& profile,
                 Report& report)
    : evidence_(evidence),
      leeway_(leeway_of(evidence.graph(), profile)),
      replay_(evidence, targets),
      causes_(replay_),
      coverage_(replay_),
      report_(report) {}

void Checker::accept_exact(NodeId node, const Positions& rows, bool with_coverage) {
  report_.taps.push_back(result_for(node, rows));
  // Coverage replays only rows whose inputs are in the trace, so it needs no gap filled.
  if (with_coverage) coverage_.add(node, rows);
}

void Checker::judge_tap(NodeId node, const Positions& rows, bool with_coverage) {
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
    coverage_.add(node, rows);
  }
}

CheckProgress Checker::progress(NodeId next) const {
  return {next, report_, coverage_.trials(), causes_.memory(), saw_non_finite_};
}

void Checker::resume(const CheckProgress& progress) {
  const Report& earlier = progress.report;
  report_.verdict = earlier.verdict;
  report_.findings = earlier.findings;
  report_.taps = earlier.taps;
  report_.skipped = earlier.skipped;
  for (Leeway& way : leeway_) {
    if (std::ranges::count(earlier.warnings, way.remark) > 0) way.remark.clear();
  }
  report_.warnings = earlier.warnings;
  coverage_.resume(progress.trials);
  causes_.recall(progress.causes);
  saw_non_finite_ = progress.saw_non_finite;
}

TapResult Checker::result_for(NodeId node, const Positions& rows) const {
  return {.id = evidence_.graph()[node].id,
          .tap = evidence_.tap(node)->name(),
          .rows = std::ssize(rows),
          .across_gap = evidence_.rows_with_inputs(node, rows) != rows};
}

bool Checker::try_leeway(NodeId node, const Positions& rows, Judgement& judgement) {
  const Demand gaps = evidence_.gaps_before(node, rows);
  Leeway* taken = nullptr;
  for (Leeway& way : leeway_) {
    if (judgement.failing.empty() || !replay_.is_touched(node, gaps, way.variant)) continue;
    try {
      Judgement other = judge(replay_, node, rows, {&way.variant});
      // A local fault must not look as if it were everywhere, so a much better fit stands.
      if (2 * other.failing.size() > judgement.failing.size()) continue;
      judgement = std::move(other);
      taken = &way;
    } catch (const MissingWeight&) {
      continue;  // that way leads to an expert which the port did not give
    }
  }
  if (taken != nullptr && !taken->remark.empty())
    report_.warnings.push_back(std::exchange(taken->remark, ""));
  return taken != nullptr;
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

/// Whether other roundings, and nothing else, could explain the failure.
bool Checker::is_imprecision(NodeId node, const Judgement& failure, bool across_gap) {
  const bool magnifies = across_gap || evidence_.graph()[node].id.tap == Tap::attn_heads;
  if (!looks_like_rounding(failure, magnifies)) return false;
  const Scenario loose{.tolerance = Tolerance::approximate, .doubts_all_choices = true};
  return compare(replay_, node, failure.failing, loose).failing.empty();
}

/// Keeps the failing rows that a mild cause cannot account for. Across a gap, that is certain only
/// of those with a gross flaw.
Judgement Checker::left_by(const Variant& cause, NodeId node, Judgement failure) {
  Judgement after;
  try {
    after = compare(replay_, node, evidence_.rows_with_inputs(node, failure.failing), {&cause});
  } catch (const MissingWeight&) {
    // The cause cannot be tried on more rows, which then count as across a gap.
  }
  std::erase_if(failure.failing, [&](Index position) {
    const Flaw flaw = failure.rows.at(position).flaw;
    if (flaw == Flaw::not_finite || flaw == Flaw::invalid_choice || flaw == Flaw::too_far)
      return false;
    return !after.rows.contains(position) || !after.rows.at(position).fails();
  });
  return failure;
}

Finding Checker::diagnose(NodeId node, const Judgement& failure) {
  const bool across_gap = evidence_.rows_with_inputs(node, failure.failing) != failure.failing;
  Finding finding = describe(replay_, node, failure);
  finding.is_non_finite = std::ranges::all_of(failure.failing, [&](Index position) {
    return failure.rows.at(position).flaw == Flaw::not_finite;
  });
  CauseFinder::Explanation found;
  if (failure.rows.at(failure.failing.front()).flaw != Flaw::not_finite) {
    found = causes_.explain(node, failure, Tolerance::conformant);
  }
  if (!found.causes.empty()) {
    finding.verdict = found.causes.front()->verdict;
  } else if (is_imprecision(node, failure, across_gap)) {
    finding.verdict = Verdict::approximate;
  } else {
    found = causes_.explain(node, failure, Tolerance::approximate);
  }
  // A cause is confirmed on a sample of the rows, and a mild one must not excuse the others.
  if (finding.verdict == Verdict::approximate && !found.causes.empty()) {
    const Judgement left = left_by(found.supposed, node, failure);
    if (!left.failing.empty() && left.failing != failure.failing) {
      Finding graver = diagnose(node, left);
      graver.pattern.push_back(
          fmt::format("other rows fail too, and {} gives their values", found.causes.front()->id));
      if (graver.verdict == Verdict::wrong) return graver;
    }
  }
  for (const Fault* fault : found.untried) {
    finding.pattern.push_back(fmt::format(
        "{} was not tried in rows with so long a history; add an earlier row", fault->id));
  }
  finding.causes = found.causes;
  finding.on_top_of = found.on_top_of;
  finding.possible = {finding.verdict};
  if (across_gap && finding.verdict == Verdict::approximate)
    finding.possible.push_back(Verdict::wrong);

  const bool is_first = report_.taps.empty() && (!report_.part || report_.part->shard.index == 0);
  if (is_first && finding.causes.empty() && is_unrelated(failure.total())) {
    report_.warnings.push_back(fmt::format(
        "the first tap, {}, is unrelated to this model's: the trace is probably from another "
        "model, seed or list of tokens{}",
        finding.tap, across_gap ? ", or a gross fault comes before it" : ""));
  }
  return finding;
}

}  // namespace step5
