#include "conformance/diagnosis/known_inputs.hpp"

#include <fmt/core.h>

#include "conformance/diagnosis/measuring.hpp"
#include "conformance/diagnosis/precision.hpp"
#include "conformance/faults/parameters.hpp"
#include "conformance/report/pattern.hpp"
#include "ref_cpu/checkpoint/overlay.hpp"

namespace step5 {
namespace {

using oracle::Tolerance;
using Flaw = RowScore::Flaw;

// Errors are compared by their squares.

/// Passing is no proof, since a fault can widen the bounds. A cause must leave no more than this
/// share.
constexpr double most_left = 0.5;
/// The same if it makes other rows fail, or is given wider room.
constexpr double most_left_if_doubtful = 0.25;
/// With a gap and other roundings too, nearly anything passes.
constexpr double most_left_if_loose = 0.01;

/// An op may have this many faults beside its cause. Each must lower the error to this share.
constexpr Index most_other_faults = 3;
constexpr double partial_gain = 0.95;

/// The rows before a fault count as merely imprecise only if there are this many to tell by.
constexpr Index least_imprecise_rows = 4;

struct Suspect {
  const Fault* fault;
  const Variant* variant;
  // How it fared.
  Index rows_left = 0;
  double error = 0;
};

using Suspects = std::vector<Suspect>;

Variant together(const Suspects& suspects) {
  std::vector<const Variant*> variants;
  for (const Suspect& each : suspects) variants.push_back(each.variant);
  return step5::together(variants);
}

Suspects joined(Suspects given, const Suspect& suspect) {
  given.push_back(suspect);
  return given;
}

class CauseSearch {
 public:
  CauseSearch(const KnownOp& op, const Judgement& failure, Tolerance tolerance)
      : op_(op),
        failure_(failure),
        tolerance_(tolerance),
        witnesses_(op.witnesses_among(failure.failing)) {}

  /// If no one fault fits, the one that comes nearest is taken as given, and the search goes on.
  Causes run() {
    if (witnesses_.failing.empty()) return {};
    Causes none;
    Suspects suspects = all_suspects(none.untried);
    Suspects given;
    double screened_error = failure_.total(first_rows()).squared_error;
    while (true) {
      Suspects confirmed;
      std::optional<Suspect> nearest;
      screened_error *= partial_gain;
      for (Suspect suspect : suspects) {
        try {
          const Judgement screened = compare(joined(given, suspect), first_rows());
          if (fits(given, screened, suspect)) confirmed.push_back(suspect);
          if (!(screened.total(first_rows()).squared_error < screened_error)) continue;
          screened_error = screened.total(first_rows()).squared_error;
          nearest = suspect;
        } catch (const MissingWeight&) {
          continue;  // the fault reads a weight that the model does not, and that was not given
        }
      }
      if (!confirmed.empty()) return ranked(confirmed, given);
      if (!nearest || !is_strict() || std::ssize(given) == most_other_faults) return none;
      given.push_back(*nearest);
      std::erase_if(suspects, [&](const Suspect& each) { return each.fault == nearest->fault; });
    }
  }

 private:
  bool is_strict() const { return tolerance_ == Tolerance::conformant; }
  const Positions& first_rows() const {
    return witnesses_.screened.empty() ? witnesses_.all : witnesses_.screened;
  }

  Suspects all_suspects(std::vector<const Fault*>& untried) const {
    Suspects suspects;
    for (const Fault& fault : catalogue()) {
      for (const Variant& variant : fault.variants) {
        if (!is_strict() && fault.verdict != Verdict::wrong) continue;
        const KnownOp::Chance chance = op_.chance_of(variant, witnesses_);
        if (chance == KnownOp::Chance::worth_trying) suspects.push_back({&fault, &variant});
        if (chance == KnownOp::Chance::too_costly) untried.push_back(&fault);
      }
    }
    return suspects;
  }

  Judgement compare(const Suspects& supposed, const Positions& rows) const {
    const Variant all = together(supposed);
    return op_.compare(rows, &all, tolerance_);
  }

  /// Across a gap the bounds are wide, so passing is not enough.
  Index unmended(const Judgement& after, const Positions& among) const {
    return std::ranges::count_if(shared(among, failure_.failing), [&](Index position) {
      const RowScore& before = failure_.rows.at(position);
      const RowScore& now = after.rows.at(position);
      return now.fails() || (witnesses_.across_gap && before.flaw == Flaw::none &&
                             now.tally.flips >= before.tally.flips &&
                             now.tally.squared_error >= most_left * before.tally.squared_error);
    });
  }

  bool fits(const Suspects& given, const Judgement& screened, Suspect& suspect) const {
    if (2 * unmended(screened, first_rows()) > std::ssize(first_rows())) return false;
    const Positions& failing = witnesses_.failing;
    const Judgement after =
        witnesses_.screened.empty() ? screened : compare(joined(given, suspect), witnesses_.all);
    const double error = after.total(failing).squared_error;
    const auto leaves = [&](double share) {
      return error <= share * failure_.total(failing).squared_error;
    };
    suspect.rows_left = std::ssize(after.failing);
    suspect.error = witnesses_.across_gap ? after.total().squared_error : 0;
    const bool passes =
        witnesses_.across_gap
            ? 4 * std::max(unmended(after, failing), suspect.rows_left) <= std::ssize(failing) &&
                  (is_strict() || leaves(most_left_if_loose))
            : unmended(after, failing) == 0 &&
                  leaves(is_strict() && suspect.rows_left == 0 ? most_left : most_left_if_doubtful);
    if (!passes || given.empty()) return passes;

    // Each of several faults must be needed.
    const Suspects all = joined(given, suspect);
    for (Index i = 0; i < std::ssize(all); ++i) {
      Suspects others = all;
      others.erase(others.begin() + i);
      if (error >= most_left * compare(others, failing).total(failing).squared_error) return false;
    }
    return true;
  }

  static Causes ranked(Suspects confirmed, const Suspects& given) {
    const Suspect best = std::ranges::min(confirmed, {}, [](const Suspect& suspect) {
      return std::pair(suspect.rows_left, suspect.error);
    });
    std::erase_if(confirmed, [&](const Suspect& suspect) {
      return suspect.rows_left > best.rows_left || suspect.error > equally_good * best.error;
    });
    // The mildest explanation decides the verdict. Then a fault in its usual form comes first.
    std::ranges::stable_sort(confirmed, {}, [](const Suspect& suspect) {
      const bool is_unusual = suspect.variant != &suspect.fault->variants.front();
      return std::tuple(suspect.fault->verdict, is_unusual, suspect.error);
    });

    Causes found{.supposed = together(joined(given, confirmed.front()))};
    for (const Suspect& suspect : confirmed) {
      if (std::ranges::count(found.causes, suspect.fault) == 0)
        found.causes.push_back(suspect.fault);
    }
    // The gravest of several is the one to mend first, and then the one that shows at later taps.
    for (const Suspect& other : given) {
      const Fault*& milder = found.on_top_of.emplace_back(other.fault);
      if (std::pair(milder->verdict, milder) >
          std::pair(found.causes[0]->verdict, found.causes[0])) {
        found.causes = {std::exchange(milder, found.causes.front())};
      }
    }
    return found;
  }

  const KnownOp& op_;
  const Judgement& failure_;
  Tolerance tolerance_;
  KnownOp::Witnesses witnesses_;
};

/// Empty if the fault reads a weight that was not given.
Judgement judged_with(const Variant& fault, const KnownOp& op, const Judgement& failure) {
  const bool across_gap = op.witnesses_among(failure.failing).across_gap;
  try {
    return op.compare(across_gap ? failure.positions() : op.with_inputs(failure.positions()),
                      &fault, Tolerance::conformant);
  } catch (const MissingWeight&) {
    return {};
  }
}

/// The others fail for their precision alone.
void keep_rows_changed(const Judgement& with_fault, Judgement& failure) {
  Positions changed = shared(failure.failing, with_fault.positions());
  std::erase_if(changed, [&](Index position) {
    return with_fault.rows.at(position).tally.squared_error ==
           failure.rows.at(position).tally.squared_error;
  });
  if (!changed.empty()) failure.failing = changed;
}

/// In a port with other roundings every row fails. Those before the first that is objected to are
/// dropped, if another precision explains them.
void drop_imprecise_rows(const KnownOp& op, Positions objected_to, Judgement& failure) {
  Judgement before = failure;
  while (!objected_to.empty()) {
    before.rows.erase(before.rows.lower_bound(objected_to.front()), before.rows.end());
    before.failing = shared(failure.failing, before.positions());
    const bool is_everywhere = std::ssize(before.failing) >= least_imprecise_rows &&
                               10 * before.failing.size() >= 9 * before.rows.size();
    if (!is_everywhere) return;
    const std::optional<Objection> objection = objection_to_precision(op, before);
    if (!objection) failure.failing = without(failure.failing, before.failing);
    objected_to = objection.value_or(Objection{}).rows;
  }
}

bool differs_only_in_ties(const KnownOp& op, const Judgement& failure) {
  return op.tap() == Tap::regions && op.with_inputs(failure.failing) == failure.failing &&
         op.compare(failure.failing, &unordered_ties().variants.front(), Tolerance::conformant)
             .failing.empty();
}

/// For a failure that no catalogued fault explains to the last rounding.
void explain_uncatalogued(const KnownOp& op, Explanation& result) {
  Judgement& failure = result.failure;
  const Measuring measuring = measure(op, failure);
  const std::optional<Objection> objection = objection_to_precision(op, failure);
  if (!objection && !measuring.shows_other_function()) {
    result.verdict = Verdict::approximate;
    return;
  }
  Causes found = find_causes(op, failure, Tolerance::approximate);
  if (found.causes.empty() && objection && objection->fault != nullptr)
    found = {{objection->fault}, {}, objection->fault->variants.front()};
  if (!found.causes.empty() && measuring.measured.empty()) {
    const Judgement after = judged_with(found.supposed, op, failure);
    if (!after.rows.empty() && !objection_to_precision(op, after, &found.supposed)) {
      keep_rows_changed(after, failure);
      result.found = found;
      result.notes.emplace_back("the port also rounds otherwise than it declares");
      return;
    }
  }
  result.measured = measuring.measured;
  result.notes = measuring.notes;
  if (!objection) return;
  if (result.measured.empty() && !objection->note.empty()) result.notes.push_back(objection->note);
  drop_imprecise_rows(op, objection->rows, failure);
}

/// Keeps the failing rows that a mild cause cannot account for. Across a gap, that is certain only
/// of those with a gross flaw.
Judgement left_by(const Variant& cause, const KnownOp& op, Judgement failure) {
  Judgement after;
  try {
    after = op.compare(op.with_inputs(failure.failing), &cause, Tolerance::conformant);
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

}  // namespace

Causes find_causes(const KnownOp& op, const Judgement& failure, Tolerance tolerance) {
  return CauseSearch(op, failure, tolerance).run();
}

Explanation explain(const KnownOp& op, const Judgement& failure) {
  Explanation result{.failure = failure};
  Causes& found = result.found;
  if (failure.rows.at(failure.failing.front()).flaw == Flaw::not_finite) return result;
  found = find_causes(op, failure, Tolerance::conformant);
  if (found.causes.empty() && differs_only_in_ties(op, failure))
    found = {{&unordered_ties()}, {}, unordered_ties().variants.front()};
  if (!found.causes.empty()) {
    result.verdict = found.causes.front()->verdict;
    const auto is_milder = [&](const Fault* other) { return other->verdict < result.verdict; };
    if (!found.on_top_of.empty() && std::ranges::all_of(found.on_top_of, is_milder))
      keep_rows_changed(judged_with(found.causes.front()->variants.front(), op, failure),
                        result.failure);
  } else {
    explain_uncatalogued(op, result);
  }
  if (!found.causes.empty()) {
    for (const ParameterFit& change :
         parameters_changed(op.tap(), op.recipe(), op.recipe_with(found.supposed)))
      result.measured.push_back(measurement_of(change));
  }
  for (const Fault* fault : found.untried) {
    result.notes.push_back(fmt::format(
        "{} was not tried in rows with so long a history; add an earlier row", fault->id));
  }
  if (result.verdict == Verdict::wrong || found.causes.empty()) return result;

  // A cause is confirmed on a sample of the rows, and a mild one must not excuse the others.
  const Judgement left = left_by(found.supposed, op, failure);
  if (left.failing.empty() || left.failing == failure.failing) return result;
  Explanation graver = explain(op, left);
  graver.notes.push_back(
      fmt::format("other rows fail too, and {} gives their values", found.causes.front()->id));
  return graver.verdict == Verdict::wrong ? graver : result;
}

}  // namespace step5
