#include "conformance/noise/gap_judge.hpp"

#include "conformance/noise/description.hpp"
#include "conformance/report/pattern.hpp"
#include "ref_cpu/checkpoint/overlay.hpp"

namespace step5::noise {

Gap GapJudge::open(NodeId target, const Positions& rows) {
  Gap gap(rerunner_, ancestry_, target, rows);
  ancestry_.advance_to(gap.first);
  rerunner_.port().drop_before(rerunner_.graph().residual_before(gap.first));
  return gap;
}

GapJudgement GapJudge::judge(NodeId target, const Positions& rows,
                             std::vector<PermittedVariant>& permitted,
                             const std::vector<const Fault*>& imprecisions) {
  GapJudgement judgement;
  const Positions usable = shared(rows, rerunner_.port().usable(target));
  if (usable != rows) {
    judgement.unusable =
        describe_unusable(rerunner_.evidence(), target, rows, without(rows, usable));
  }
  if (usable.empty() || rerunner_.graph()[target].row.width() == 0) {
    return judgement;
  }

  const Gap gap = open(target, usable);
  Edits given;
  Assessment found = assess(gap, {}, usable, {.imprecisions = imprecisions});
  for (PermittedVariant& way : permitted) {
    const Edits edits{{&way.variant}};
    if (found.failing().empty() || !gap.is_touched_by(edits)) continue;
    try {
      Assessment other = assess(gap, {edits}, usable);
      // A local fault must not look as if it were everywhere, so only a much better fit stands.
      if (2 * other.failing().size() > found.failing().size()) continue;
      found = std::move(other);
      given = edits;
      judgement.permitted = &way;
    } catch (const MissingWeight&) {
      continue;  // that way leads to an expert which the port did not give
    }
  }

  judgement.tally = found.total(usable);
  judgement.levels = levels_of(gap, found);
  if (found.failing().empty()) {
    judgement.ruled_out = found.directions.ruled_out;
    judgement.idle = found.directions.idle;
    return judgement;
  }
  const Diagnosis diagnosis = diagnose(gap, given, usable, found);
  judgement.finding = describe(gap, given, found, diagnosis);
  judgement.is_unrelated = is_unrelated(judgement.tally);
  return judgement;
}

std::vector<const Fault*> GapJudge::ruled_out_by_bits(NodeId target, const Positions& rows,
                                                      const std::vector<const Fault*>& faults) {
  const Positions witnesses = witness_rows(rows);
  const Gap gap = open(target, witnesses);
  Study study(gap, {}, 0);
  study.measure(witnesses);
  return changing_any_bit(study, faults);
}

}  // namespace step5::noise
