#include "conformance/diagnosis/known_inputs.hpp"

#include <fmt/core.h>

#include "conformance/faults/parameters.hpp"
#include "ref_cpu/checkpoint/overlay.hpp"

namespace step5 {
namespace {

using oracle::Tolerance;
using Flaw = RowScore::Flaw;

// Errors are compared by their squares.

/// Faults whose errors are within this factor of the best cannot be told from it across a gap.
constexpr double equally_good = 1.25;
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

/// An error has a direction if another value of a parameter leaves no more than this of it, over at
/// least so many rows. Rounding noise is spread over every element, and gains next to nothing.
constexpr double most_left_if_directed = 0.75;
constexpr Index least_directed_rows = 4;

struct Suspect {
  const Fault* fault;
  const Variant* variant;
  // How it fared.
  Index rows_left = 0;
  double error = 0;
};

using Suspects = std::vector<Suspect>;

Variant together(const Suspects& suspects) {
  Variant all{{}, [=](oracle::Recipe& recipe, const Site& site) {
                bool is_changed = false;
                for (const Suspect& each : suspects)
                  is_changed |= each.variant->apply(recipe, site);
                return is_changed;
              }};
  for (const Suspect& each : suspects)
    std::ranges::copy(each.variant->taps, std::back_inserter(all.taps));
  return all;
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

/// Adds the parameter of the op that accounts for most of the error. Says whether there is one.
bool measure_parameter(const KnownOp& op, const Judgement& failure, Explanation& result) {
  const KnownOp::Witnesses witnesses = op.witnesses_among(failure.failing);
  if (witnesses.failing.empty()) return false;
  const Positions& few = witnesses.screened.empty() ? witnesses.failing : witnesses.screened;
  const auto errors_under = [&](const std::vector<Variant>& variants) {
    std::vector<double> errors(variants.size(), HUGE_VAL);
    for (std::size_t i = 0; i < variants.size(); ++i) {
      if (op.chance_of(variants[i], witnesses) != KnownOp::Chance::worth_trying) continue;
      errors[i] = op.compare(few, &variants[i], Tolerance::conformant).total(few).squared_error;
    }
    return errors;
  };
  std::optional<ParameterFit> best;
  for (const Parameter& parameter : parameters()) {
    if (std::ranges::count(parameter.taps, op.tap()) == 0) continue;
    const std::optional<ParameterFit> fit = fit_parameter(parameter, op.recipe(), errors_under);
    if (fit && (!best || fit->error_left < best->error_left)) best = fit;
  }
  if (!best) return false;

  const Variant supposed = best->parameter->at(best->found);
  const Judgement after = op.compare(witnesses.all, &supposed, Tolerance::conformant);
  const double left =
      after.total(witnesses.failing).squared_error / failure.total(witnesses.failing).squared_error;
  const bool is_all = after.failing.empty() && left < most_left_if_doubtful;
  if (!is_all &&
      (left > most_left_if_directed || std::ssize(witnesses.failing) < least_directed_rows))
    return false;
  if (is_all) {
    result.measured.push_back(
        {std::string(best->parameter->name), {}, best->expected, best->found, best->uncertainty});
  } else {
    result.notes.push_back(
        fmt::format("another {} would remove {:.0f}% of the squared error, but not all of it",
                    best->parameter->name, 100 * (1 - left)));
  }
  return true;
}

/// Whether other roundings, and nothing else, could explain the failure.
bool is_imprecision(const KnownOp& op, const Judgement& failure) {
  const bool magnifies =
      op.with_inputs(failure.failing) != failure.failing || op.tap() == Tap::attn_heads;
  return looks_like_rounding(failure, magnifies) &&
         op.compare(failure.failing, nullptr, Tolerance::approximate).failing.empty();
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
  if (!found.causes.empty()) {
    result.verdict = found.causes.front()->verdict;
  } else if (!measure_parameter(op, failure, result) && is_imprecision(op, failure)) {
    result.verdict = Verdict::approximate;
  } else if (result.measured.empty()) {
    found = find_causes(op, failure, Tolerance::approximate);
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
