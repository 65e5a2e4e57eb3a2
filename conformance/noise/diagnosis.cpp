#include "conformance/noise/diagnosis.hpp"

#include <fmt/format.h>

#include "conformance/faults/parameters.hpp"
#include "conformance/noise/limits.hpp"
#include "ref_cpu/checkpoint/overlay.hpp"

namespace step5::noise {
namespace {

using Flaw = RowScore::Flaw;

// These bound the work on a failure.
constexpr Index screened_rows = 3;
constexpr Index confirming_rows = 16;
constexpr Index most_confirmations = 3;
constexpr Index most_refinements = 3;
constexpr Index most_mild_causes = 2;
constexpr Index most_parts_listed = 2;
constexpr Index longest_loss = 256;
/// The error that is left when a sixteenth of such a block is supposed lost is about 0.97.
constexpr double hint_of_loss = 0.98;

/// Faults whose errors are within this factor of the best cannot be told from it.
constexpr double equally_good = 1.25;

const Scope by_size_and_parts{.tests_directions = false, .takes_second_look = false};

struct Candidate {
  Suspect suspect;
  double error_left = 1;  ///< as a share of the failure's, in the screened rows
};

std::vector<Suspect> other_suspects(const Gap& gap) {
  std::vector<Suspect> suspects;
  for (const Fault& fault : catalogue()) {
    for (const Variant& form : fault.variants) {
      if (fault.verdict == Verdict::wrong && &form == &fault.variants.front()) continue;
      if (gap.is_touched_by({{&form}})) suspects.push_back({&fault, {{&form}}});
    }
  }
  return suspects;
}

/// If leaving out a product's last few inputs helps, the port may have lost a longer block.
std::vector<Suspect> longer_losses(const std::vector<Candidate>& best_first) {
  const auto loss = std::ranges::find(best_first, nullptr,
                                      [](const Candidate& each) { return each.suspect.fault; });
  if (loss == best_first.end() || loss->error_left > hint_of_loss) return {};
  std::vector<Suspect> longer;
  Gain gain = loss->suspect.edits.gains.front();
  for (Index lost = 2 * (gain.end - gain.first); lost <= longest_loss && lost < gain.end;
       lost *= 2) {
    gain.first = gain.end - lost;
    longer.push_back({nullptr, {{}, {gain}}});
  }
  return longer;
}

/// `left` is what was estimated with the part already scaled by `factor`.
Measurement measurement_of(const PartFactor& part, double factor, const Estimate& left) {
  return {std::string(part.name), part.index, 1, factor + left.share - left.bias / 2,
          std::hypot(left.error, left.bias / 2, limits::precision_factor / 8)};
}

/// One failure under one supposition.
class Inquiry {
 public:
  Inquiry(const Gap& gap, const Supposition& supposed, const Positions& rows,
          const Assessment& failure)
      : gap_(gap),
        supposed_(supposed),
        failure_(failure),
        failing_(failure.failing()),
        witnesses_(sample(failing_, confirming_rows)),
        // Where few rows fail, many faults mend them by chance, and only the other rows tell.
        rows_(united(witnesses_,
                     is_confined() ? witness_rows(rows) : sample(rows, confirming_rows / 4))) {}

  /// The suspects that leave no more than noise: the best, and those that cannot be told from it.
  std::vector<Suspect> causes_among(const std::vector<Suspect>& suspects) {
    std::vector<Candidate> candidates = screen(suspects);
    std::ranges::copy(screen(longer_losses(candidates)), std::back_inserter(candidates));
    std::ranges::stable_sort(candidates, {}, &Candidate::error_left);
    std::vector<Suspect> confirmed;
    double best = HUGE_VAL;
    Index tries = 0;
    for (const auto& [suspect, error_left] : candidates) {
      if (error_left > std::min(equally_good * best, limits::error_left)) break;
      if (std::ranges::count(confirmed, suspect.fault, &Suspect::fault) > 0) continue;
      if (tries++ == most_confirmations) break;
      if (!is_confirmed(suspect)) continue;
      confirmed.push_back(suspect);
      best = std::min(best, error_left);
    }
    // The mildest explanation decides the verdict.
    std::ranges::stable_sort(confirmed, {}, [](const Suspect& each) {
      return each.fault != nullptr ? each.fault->verdict : Verdict::wrong;
    });
    return confirmed;
  }

  /// A wrong rule of choice may give the port's rows only together with flips, which screening does
  /// not follow. It fails some rows and leaves the others alone.
  void add_rules_of_choice(const std::vector<Suspect>& suspects, std::vector<Suspect>& causes) {
    if (!is_confined() || !failure_.scaled_parts.empty()) return;
    for (const Suspect& suspect : suspects) {
      const auto edits_it = [&](NodeId node) {
        return gap_.rerunner.is_edited(suspect.edits, node);
      };
      const bool is_new = std::ranges::count(causes, suspect.fault, &Suspect::fault) == 0;
      if (is_new && std::ranges::any_of(gap_.followed, edits_it) && is_confirmed(suspect))
        causes.push_back(suspect);
    }
  }

  /// The parameter whose value alone leaves no more than noise. Given a cause, only those of its op
  /// are tried.
  std::optional<ParameterFit> parameter_beside(const Suspect* cause) {
    const auto errors_under = [&](const std::vector<Variant>& variants) {
      std::vector<Suspect> suspects(variants.size());
      for (std::size_t i = 0; i < variants.size(); ++i) suspects[i].edits.faults = {&variants[i]};
      std::vector<double> errors(suspects.size(), HUGE_VAL);
      compare_with_base(suspects,
                        [&](Index i, double left, const Rerun&) { errors[i] = left * left; });
      return errors;
    };
    double most = oracle::square(limits::error_left);
    std::optional<ParameterFit> best;
    for (const Parameter& parameter : parameters()) {
      const std::optional<NodeId> node = node_with(parameter, cause);
      if (!node) continue;
      const auto fit = fit_parameter(parameter, gap_.rerunner.graph()[*node].recipe, errors_under);
      if (!fit || fit->error_left >= most) continue;
      best = fit;
      most = fit->error_left;
    }
    if (!best) return {};
    const Variant supposed = best->parameter->at(best->found);
    return is_confirmed({nullptr, {{&supposed}}}) ? best : std::nullopt;
  }

  /// A cause may be an extreme value of a parameter, and fit all but the rows that tell them apart.
  std::optional<ParameterFit> parameter_in_place_of(const Suspect& cause) {
    const auto touches = [&](const Parameter& parameter) {
      return node_with(parameter, &cause).has_value();
    };
    if (std::ranges::none_of(parameters(), touches)) return {};
    const Positions rows = witness_rows(failing_);
    Assessment telling = failure_;
    telling.oversized.clear();
    const Assessment with_cause = assess(gap_, with(cause.edits), rows, by_size_and_parts);
    for (const RowMeasure& row : with_cause.rows) {
      if (row.ratio() > limits::size(INT32_MAX)) telling.oversized.push_back(row.position);
    }
    if (telling.oversized.empty()) return {};
    const auto fit = Inquiry(gap_, supposed_, rows, telling).parameter_beside(&cause);
    if (!fit) return {};
    const Variant supposed = fit->parameter->at(fit->found);
    const Assessment with_fit = assess(gap_, with({{&supposed}}), rows, by_size_and_parts);
    // Those rows were picked for their error, which almost any change lowers. The others must
    // agree.
    Index nearer = 0;
    Index further = 0;
    for (const RowMeasure& row : with_fit.rows) {
      nearer += row.error < with_cause.at(row.position).error;
      further += row.error > with_cause.at(row.position).error;
    }
    const bool is_better = with_fit.median_error(telling.oversized) <
                           limits::error_left * with_cause.median_error(telling.oversized);
    return is_better && nearer > 3 * further ? fit : std::nullopt;
  }

  /// A fault that is no larger than the noise cannot lower the error much. It is the cause if all
  /// of its effect is there, and no part explains more.
  const Lead* faint_cause() const {
    for (const Lead& lead : failure_.directions.leads) {
      const bool is_outdone =
          !failure_.scaled_parts.empty() &&
          failure_.scaled_parts.front().deviations() > equally_good * lead.deviations;
      const bool is_whole =
          std::abs(lead.estimate.share - 1) < limits::least_fault_share + 3 * lead.estimate.error;
      if (is_whole && !is_outdone && (!lead.is_by_choices || leaves_nothing(lead))) return &lead;
    }
    return nullptr;
  }

  /// The first estimate ignores what the part does to the rest of the layer, so it is supposed and
  /// measured again. Says whether that leaves no more than noise.
  bool measure(const PartFactor& part, Measurement& measured) {
    measured = measurement_of(part, 1, part.estimate);
    if (!part.gain) return false;
    const Positions rows = united(rows_, sample(part.rows, confirming_rows));
    double error = failure_.median_error(witnesses_);
    for (Index round = 0; round < most_refinements; ++round) {
      Gain gain = *part.gain;
      gain.factor = static_cast<float>(measured.found);
      const Assessment after = assess(gap_, with({{}, {gain}}), rows, by_size_and_parts);
      const auto same = std::ranges::find_if(after.parts, [&](const PartFactor& each) {
        return each.name == part.name && each.index == part.index;
      });
      if (same == after.parts.end()) return false;
      const bool is_mended = after.failing().empty();
      const bool has_helped = after.median_error(witnesses_) < error / 2;
      if (has_helped || (is_mended && same->estimate.error < part.estimate.error)) {
        measured = measurement_of(part, gain.factor, same->estimate);
      }
      if (is_mended || !has_helped) return is_mended;
      error = after.median_error(witnesses_);
    }
    return false;
  }

 private:
  bool is_confined() const { return 2 * failing_.size() <= failure_.rows.size(); }

  Supposition with(const Edits& more) const {
    return {supposed_.edits.with(more), supposed_.is_loose, supposed_.roughness};
  }

  /// Choices may be likelier under a fault than without it, and still come from a third rule.
  bool leaves_nothing(const Lead& lead) const {
    return assess(gap_, with(lead.suspect.edits), lead.rows).failing().empty();
  }

  /// The first that has the parameter, and that the cause edits if there is one.
  std::optional<NodeId> node_with(const Parameter& parameter, const Suspect* cause) const {
    for (const NodeId node : gap_.nodes) {
      if (std::ranges::count(parameter.taps, gap_.rerunner.graph()[node].id.tap) == 0) continue;
      if (cause == nullptr || gap_.rerunner.is_edited(cause->edits, node)) return node;
    }
    return {};
  }

  bool has_flaw(Flaw flaw) const {
    return std::ranges::any_of(witnesses_,
                               [&](Index position) { return failure_.at(position).flaw == flaw; });
  }

  /// Shows each suspect's rerun of a few failing rows, with its error as a share of the base's.
  void compare_with_base(const std::vector<Suspect>& suspects,
                         const std::function<void(Index, double, const Rerun&)>& visit) {
    if (suspects.empty()) return;
    // Early rows look back on little, and so tell few faults apart.
    const Positions few =
        sample({failing_.begin() + std::ssize(failing_) / 3, failing_.end()}, screened_rows);
    if (!study_) study_.emplace(gap_, supposed_, 2).measure(few);
    Rerun& base = study_->family().base();
    const std::vector<double> before = study_->distances(base, few);

    std::vector<Rerun> children;
    children.reserve(suspects.size());
    for (const Suspect& suspect : suspects) children.push_back(base.child(suspect.edits));
    study_->run_children(children, std::vector(children.size(), few), [&](Index i, Rerun& child) {
      std::vector<double> shares = study_->distances(child, few);
      for (std::size_t row = 0; row < few.size(); ++row) {
        shares[row] = before[row] > 0 ? shares[row] / before[row] : 1;
      }
      // The port may have a flip in any one of them.
      std::ranges::sort(shares);
      visit(i, (shares.front() + shares[(shares.size() - 1) / 2]) / 2, child);
    });
  }

  /// Those that bring those rows nearer to the port's, best first.
  std::vector<Candidate> screen(const std::vector<Suspect>& suspects) {
    const auto digits_in = [&](const Rerun& rerun) {
      return gap_.rerunner.recipe(rerun, gap_.target).actual_output().digits;
    };
    const bool is_mistyped = has_flaw(Flaw::too_wide) || has_flaw(Flaw::too_narrow);
    std::vector<Candidate> candidates;
    compare_with_base(suspects, [&](Index i, double left, const Rerun& child) {
      if (is_mistyped ? digits_in(child) != digits_in(*child.parent) : left < 1) {
        candidates.push_back(
            {suspects[i], is_mistyped ? std::min(left, limits::error_left) : left});
      }
    });
    std::ranges::stable_sort(candidates, {}, &Candidate::error_left);
    return candidates;
  }

  bool is_confirmed(const Suspect& suspect) {
    try {
      const Assessment after = assess(gap_, with(suspect.edits), rows_, by_size_and_parts);
      // A few rows may have a flip that was not found, or a rare rounding.
      const Index most_failing = std::ssize(witnesses_) / 8 + std::ssize(rows_) / 48;
      if (std::ssize(after.failing()) > most_failing) return false;
      if (has_flaw(Flaw::too_wide) || has_flaw(Flaw::too_narrow) || has_flaw(Flaw::invalid_choice))
        return true;
      // Coarser arithmetic has more noise, which must not be what lets the rows pass.
      const Positions others = without(rows_, failing_);
      if (after.median_error(others) >
          limits::size(std::ssize(others) + 1) * failure_.median_error(others))
        return false;
      const double share =
          supposed_.roughness > 0 ? limits::error_left_if_rough : limits::error_left;
      return after.median_error(witnesses_) < share * failure_.median_error(witnesses_);
    } catch (const MissingWeight&) {
      return false;
    }
  }

  const Gap& gap_;
  const Supposition& supposed_;
  const Assessment& failure_;
  Positions failing_;
  Positions witnesses_;
  Positions rows_;
  std::optional<Study> study_;
};

class Diagnoser {
 public:
  Diagnoser(const Gap& gap, const Positions& rows) : gap_(gap), rows_(rows) {}

  Diagnosis run(const Edits& given, const Assessment& failure) {
    const Supposition supposed{given};
    Inquiry inquiry(gap_, supposed, rows_, failure);
    if (explain_as_wrong(inquiry, failure)) return found_;

    const bool may_go_on = std::ssize(found_.on_top_of) < most_mild_causes;
    const std::vector<Suspect> causes =
        may_go_on ? inquiry.causes_among(other_suspects(gap_)) : std::vector<Suspect>();
    if (causes.empty()) return allowing_for_precision(given, failure);
    name(causes);
    if (found_.verdict == Verdict::wrong) return found_;

    // A cause is confirmed on a sample of the rows, and a mild one must not excuse the others.
    const Edits milder = given.with(causes.front().edits);
    const Assessment rest = assess(gap_, {milder}, rows_);
    if (rest.failing().empty()) return found_;
    Diagnosis mild = found_;
    found_ = {.on_top_of = mild.on_top_of};
    found_.on_top_of.push_back(causes.front().fault);
    return run(milder, rest).verdict == Verdict::wrong || !found_.causes.empty() ? found_ : mild;
  }

 private:
  /// By a wrong function, a factor on one part, or the value of a parameter.
  bool explain_as_wrong(Inquiry& inquiry, const Assessment& failure) {
    found_.verdict = Verdict::wrong;
    found_.rows = failure.failing();
    found_.measured.clear();
    found_.notes.clear();
    if (const Lead* lead = inquiry.faint_cause()) {
      name({lead->suspect}, lead->estimate);
      return true;
    }
    std::vector<Suspect> causes = inquiry.causes_among(wrong_suspects(gap_));
    inquiry.add_rules_of_choice(wrong_suspects(gap_), causes);
    if (!causes.empty() && note_parameter(inquiry.parameter_in_place_of(causes.front())))
      return true;
    if (!causes.empty()) name(causes);
    if (failure.scaled_parts.empty())
      return !causes.empty() || note_parameter(inquiry.parameter_beside(nullptr));

    Measurement measured;
    const bool is_all = inquiry.measure(failure.scaled_parts.front(), measured);
    if (is_all) found_.measured.push_back(measured);
    if (!causes.empty()) return true;
    if (is_all) {
      if (failure.oversized.empty()) found_.rows = failure.scaled_parts.front().rows;
      found_.notes.emplace_back("the measured factor leaves no more than noise");
      return true;
    }
    if (note_parameter(inquiry.parameter_beside(nullptr))) return true;
    list_scaled_parts(failure);
    return false;
  }

  bool note_parameter(const std::optional<ParameterFit>& fit) {
    if (!fit) return false;
    found_.measured.push_back(
        {std::string(fit->parameter->name), {}, fit->expected, fit->found, fit->uncertainty});
    found_.notes.emplace_back("the measured value leaves no more than noise");
    return true;
  }

  /// Where no one factor is the whole error, the clearest part of each kind still narrows it down.
  /// A head or an expert is listed only if it stands out from the others.
  void list_scaled_parts(const Assessment& failure) {
    for (const PartFactor& part : failure.scaled_parts) {
      const auto is_rival = [&](const PartFactor& other) {
        return &other != &part && other.name == part.name &&
               3 * other.deviations() > part.deviations();
      };
      if (std::ssize(found_.measured) == most_parts_listed) break;
      if (std::ranges::none_of(failure.scaled_parts, is_rival)) {
        found_.measured.push_back(measurement_of(part, 1, part.estimate));
      }
    }
    if (!found_.measured.empty())
      found_.notes.emplace_back("no one factor accounts for all of the error");
  }

  void name(const std::vector<Suspect>& causes, const Estimate& share = {1, 0, 0}) {
    const Suspect& best = causes.front();
    found_.verdict = best.fault != nullptr ? best.fault->verdict : Verdict::wrong;
    if (found_.verdict != Verdict::wrong) found_.measured.clear();
    for (const Suspect& cause : causes) {
      if (cause.fault != nullptr) found_.causes.push_back(cause.fault);
    }
    if (best.fault == nullptr) measure_lost_inputs(best, share);
  }

  void measure_lost_inputs(const Suspect& suspect, const Estimate& share) {
    const Gain& gain = suspect.edits.gains.front();
    found_.measured.push_back({fmt::format("last block of {} inputs to {}", gain.end - gain.first,
                                           name_of(gap_.rerunner.graph()[gain.node].id.tap)),
                               {},
                               1,
                               1 - share.share,
                               std::max(share.error, limits::ruled_out_error)});
  }

  /// The roughness at which noise is as large as the error of the better rows. Other precisions
  /// reach nearly every row, so an error in some rows alone gets none.
  float roughness_for(const Edits& given, const Assessment& failure) const {
    std::vector<double> ratios;
    for (const RowMeasure& row : failure.rows) ratios.push_back(row.ratio());
    const double usual = quantile(ratios, 0.25);
    if (usual <= 1 || gap_.rerunner.graph()[gap_.target].recipe.is_choice()) return 0;

    Study study(gap_, {given, true, limits::least_roughness}, 2);
    std::vector<double> growths;
    for (const RowMeasure& row : study.measure(sample(rows_, confirming_rows / 2))) {
      growths.push_back(row.noise / failure.at(row.position).noise);
    }
    const double added = std::max(oracle::square(quantile(growths, 0.5)) - 1, 0.01);
    const double wanted = oracle::square(limits::size(INT32_MAX) * usual) - 1;
    return static_cast<float>(std::min<double>(limits::least_roughness * std::sqrt(wanted / added),
                                               limits::most_roughness));
  }

  /// `approximate` if coarser arithmetic gives an error of this size, and the port's has no
  /// direction and stands out nowhere.
  Diagnosis allowing_for_precision(const Edits& given, const Assessment& strict) {
    const Supposition loose{given, true, roughness_for(given, strict)};
    const Assessment failure = assess(gap_, loose, rows_);
    if (failure.failing().empty()) {
      return found_ = {Verdict::approximate, strict.failing(), {}, found_.on_top_of};
    }
    if (loose.roughness > 0 || !failure.directions.leads.empty()) {
      const Diagnosis before = found_;
      Inquiry inquiry(gap_, loose, rows_, failure);
      if (explain_as_wrong(inquiry, failure)) return found_;
      if (found_.measured.empty()) found_ = before;
    }
    found_.rows = failure.failing();
    for (const Lead& lead : failure.directions.leads) note(lead);
    return found_;
  }

  void note(const Lead& lead) {
    if (lead.suspect.fault == nullptr) return measure_lost_inputs(lead.suspect, lead.estimate);
    found_.notes.push_back(fmt::format("the error holds {:.2f} ± {:.2f} of what {} would do",
                                       lead.estimate.share, lead.estimate.error,
                                       lead.suspect.fault->id));
  }

  const Gap& gap_;
  const Positions& rows_;
  Diagnosis found_;
};

}  // namespace

Diagnosis diagnose(const Gap& gap, const Edits& given, const Positions& rows,
                   const Assessment& failure) {
  return Diagnoser(gap, rows).run(given, failure);
}

}  // namespace step5::noise
