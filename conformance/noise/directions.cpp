#include "conformance/noise/directions.hpp"

#include "conformance/noise/limits.hpp"

namespace step5::noise {
namespace {

/// One step of a tensor core. A kernel that loses more loses these too.
constexpr Index lost_inputs = 16;

/// Two rows give no good measure of how noise lies along a direction. It is taken to be this much
/// above the average, in variance, when they alone are to clear a suspect.
constexpr double feared_concentration = 9;

/// Late rows look back on the most, so a few of them show most faults.
Positions screening_rows(const Positions& rows) {
  return united({rows[rows.size() * 3 / 4]}, {rows.back()});
}

std::vector<Suspect> suspects_among(const Gap& gap, const std::vector<const Fault*>& faults) {
  std::vector<Suspect> suspects;
  for (const Fault* fault : faults) {
    Suspect suspect{fault, {{&fault->variants.front()}}};
    if (gap.is_touched_by(suspect.edits)) suspects.push_back(std::move(suspect));
  }
  return suspects;
}

/// Runs each suspect as a child of `parent`, on its own rows.
void run_suspects(Study& study, Rerun& parent, const std::vector<Suspect>& suspects,
                  const std::vector<Positions>& rows,
                  const std::function<void(Index, Rerun&)>& visit) {
  std::vector<Rerun> children;
  children.reserve(suspects.size());
  for (const Suspect& suspect : suspects) children.push_back(parent.child(suspect.edits));
  study.run_children(children, rows, visit);
}

bool is_hinted(const Estimate& effect) {
  return effect.excess() >
         std::max(limits::least_fault_share, limits::hint_deviations * effect.error);
}

class DirectionTest {
 public:
  explicit DirectionTest(Study& study)
      : study_(study),
        smooth_{Role::smooth, {.is_smooth = true}, study.gap().first, study.family().base().edits} {
    study.gap().ancestry.hand_down(smooth_);
    for (const RowMeasure& row : study.measures()) {
      if (!row.is_doubted) rows_.push_back(row.position);
    }
  }

  Directions run(const std::vector<Suspect>& all) {
    if (rows_.empty()) return {};
    const Positions few = screening_rows(rows_);
    std::vector<Suspect> open;
    std::vector<Positions> rows;
    run_suspects(study_, smooth_, all, std::vector(all.size(), few), [&](Index i, Rerun& rerun) {
      Positions wanted = rows_to_decide(all[i], rerun, few);
      if (wanted.empty()) return;
      open.push_back(all[i]);
      rows.push_back(std::move(wanted));
    });
    std::vector<Suspect> close;
    std::vector<Estimate> estimates;
    run_suspects(study_, smooth_, open, rows, [&](Index i, Rerun& rerun) {
      const Projection fit = fit_along(rerun);
      const Estimate estimate = fit.estimate();
      if (fit.rows().empty() && rerun.other_choices == 0 && open[i].fault != nullptr) {
        found_.idle.push_back(open[i].fault);
      }
      if (decide_by_effect(open[i], rerun, fit)) return;
      if (rerun.other_choices == 0 && !is_hinted(estimate)) return;
      close.push_back(open[i]);
      estimates.push_back(estimate);
    });
    run_suspects(study_, study_.family().base(), close, std::vector(close.size(), rows_),
                 [&](Index i, Rerun& rerun) { decide_by_likeness(close[i], rerun, estimates[i]); });
    std::ranges::stable_sort(found_.leads, std::greater(), &Lead::deviations);
    return found_;
  }

 private:
  Projection fit_along(const Rerun& rerun) {
    Projection fit;
    const auto changed = rerun.values.find(study_.gap().target);
    if (changed == rerun.values.end() || study_.is_of_choice()) return fit;
    study_.project(changed->second,
                   Rerunner::result(*rerun.parent, changed->first, changed->second.positions),
                   [&](Index, Index) { return std::pair(&fit, 1.0); });
    return fit;
  }

  /// None if the few rows clear the suspect, or if even all rows could not tell.
  Positions rows_to_decide(const Suspect& suspect, const Rerun& rerun, const Positions& few) {
    const Projection fit = fit_along(rerun);
    const Estimate estimate = fit.estimate(feared_concentration);
    const bool is_clear = estimate.excess() < limits::least_fault_share;
    if (is_clear && estimate.error < limits::ruled_out_error) {
      rule_out(suspect);
      return {};
    }
    const bool is_in_every_row = fit.rows() == few && rerun.evidence == 0;
    const double best_error = fit.estimate(1).error * std::sqrt(static_cast<double>(few.size()) /
                                                                static_cast<double>(rows_.size()));
    return is_in_every_row && best_error > 1 ? Positions() : rows_;
  }

  bool decide_by_effect(const Suspect& suspect, const Rerun& rerun, const Projection& fit) {
    const Estimate estimate = fit.estimate();
    const double deviations = estimate.excess() / estimate.error;
    if (deviations > limits::deviations && estimate.excess() > limits::least_fault_share) {
      found_.leads.push_back({suspect, estimate, deviations, false, fit.rows()});
      return true;
    }
    const bool is_absent =
        estimate.error < limits::ruled_out_error || fails_by_size(rerun, fit.rows());
    if (is_absent) rule_out(suspect);
    return is_absent;
  }

  /// With the roundings in, a suspect also foretells how a port that has the fault rounds and
  /// chooses. A correct port is no nearer to it than to the base.
  void decide_by_likeness(const Suspect& suspect, const Rerun& rerun, const Estimate& effect) {
    const Projection fit = fit_along(rerun);
    const Estimate estimate = fit.estimate();
    const double nearer = (estimate.share - 0.5) / estimate.error;
    if (is_hinted(effect) && nearer > limits::likeness_deviations) {
      found_.leads.push_back(
          {suspect, effect, std::max(nearer, effect.excess() / effect.error), false, fit.rows()});
      return;
    }
    const double enough =
        limits::choice_evidence(std::ssize(study_.gap().rerunner.graph().model().layers));
    const double evidence = rerun.evidence - mistaken_evidence(rerun);
    if (-evidence > enough) rule_out(suspect);
    if (evidence <= enough) {
      if (is_hinted(effect)) found_.hinted.push_back(suspect);
      return;
    }
    const double deviations = std::sqrt(2 * evidence);
    found_.leads.push_back({suspect, {1, 0, 1 / deviations}, deviations, true, rows_});
  }

  /// The base may keep its own choice because the other hides in the noise, or is beyond what noise
  /// allows. A row counts against the suspect only if the port is clearly nearer to the base there.
  double mistaken_evidence(const Rerun& rerun) {
    if (rerun.rival_choices.empty() || study_.is_of_choice()) return 0;
    Rerun& base = study_.family().base();
    std::vector<Rerun> rival{base.child({})};
    rival[0].forced = rerun.rival_choices;
    Positions rows;
    for (const auto& [position, evidence] : rerun.rival_evidence) rows.push_back(position);
    double mistaken = 0;
    study_.run_children(rival, {rows}, [&](Index, Rerun& child) {
      const std::vector<double> effects = study_.distances(child, base, rows);
      const std::vector<double> errors = study_.distances(child, rows);
      for (std::size_t i = 0; i < rows.size(); ++i) {
        const RowMeasure& row = study_.measure_at(rows[i]);
        // 1 if the port lies at the base, and −1 if it lies at the rival.
        const double side =
            (oracle::square(errors[i]) - oracle::square(row.error)) / oracle::square(effects[i]);
        if (effects[i] >= limits::visible_flip * row.noise && side > 0.5) continue;
        mistaken += std::min(rerun.rival_evidence.at(rows[i]), 0.0);
      }
    });
    return mistaken;
  }

  /// A fault that shows in a few rows only is found by their size.
  bool fails_by_size(const Rerun& rerun, const Positions& rows) {
    if (study_.is_of_choice())
      return rerun.values.contains(study_.gap().target) &&
             rerun.values.at(study_.gap().target).size() > 1;
    if (rows.empty()) return false;
    const std::vector<double> effects = study_.distances(rerun, smooth_, rows);
    for (std::size_t row = 0; row < rows.size(); ++row) {
      if (effects[row] > 2 * limits::size(1) * study_.measure_at(rows[row]).noise) return true;
    }
    return false;
  }

  void rule_out(const Suspect& suspect) {
    if (suspect.fault != nullptr) found_.ruled_out.push_back(suspect.fault);
  }

  Study& study_;
  Rerun smooth_;
  Positions rows_;
  Directions found_;
};

}  // namespace

std::vector<Suspect> wrong_suspects(const Gap& gap) {
  std::vector<const Fault*> wrong;
  for (const Fault& fault : catalogue()) {
    if (fault.verdict == Verdict::wrong) wrong.push_back(&fault);
  }
  std::vector<Suspect> suspects = suspects_among(gap, wrong);
  for (const NodeId node : gap.nodes) {
    const oracle::AnyOp& op = gap.rerunner.graph()[node].recipe.op;
    const auto* product = std::get_if<oracle::ops::Linear>(&op);
    const auto* experts = std::get_if<oracle::ops::ExpertLinear>(&op);
    const Index depth = product != nullptr   ? product->weight.spec.columns()
                        : experts != nullptr ? experts->stack.inputs()
                                             : 0;
    if (depth <= lost_inputs) continue;
    suspects.push_back({nullptr, {{}, {{node, 0, depth, depth - lost_inputs, depth, {}, 0}}}});
  }
  return suspects;
}

Directions test_directions(Study& study, const std::vector<Suspect>& suspects) {
  return DirectionTest(study).run(suspects);
}

std::vector<const Fault*> too_large_to_miss(Study& study, const std::vector<const Fault*>& faults) {
  if (study.is_of_choice()) return {};
  const Gap& gap = study.gap();
  Rerun& base = study.family().base();
  const std::vector<Suspect> suspects = suspects_among(gap, faults);
  const Positions last{study.rows().back()};
  const double limit =
      1.5 * limits::size(std::ssize(study.rows())) * study.measure_at(last[0]).noise;
  const int digits = gap.rerunner.recipe(base, gap.target).actual_output().digits;
  const bool shows_type =
      gap.rerunner.port().storage(gap.target).is_none() && digits == oracle::f32.digits;
  std::vector<const Fault*> found;
  run_suspects(
      study, base, suspects, std::vector(suspects.size(), last), [&](Index i, Rerun& rerun) {
        const int own_digits = gap.rerunner.recipe(rerun, gap.target).actual_output().digits;
        const bool is_narrowed = shows_type && own_digits <= oracle::bf16.digits;
        // One flip may be the whole effect, and would be followed in a port.
        const bool is_steady = std::ranges::none_of(gap.followed, [&](NodeId node) {
          return rerun.values.contains(node) && rerun.values.at(node).size() > 0;
        });
        const double effect = study.distances(rerun, base, last)[0];
        if (is_narrowed || effect > (is_steady ? 1 : 4) * limit) found.push_back(suspects[i].fault);
      });
  return found;
}

std::vector<const Fault*> changing_any_bit(Study& study, const std::vector<const Fault*>& faults) {
  const Gap& gap = study.gap();
  Rerun& base = study.family().base();
  std::vector<const Fault*> found;
  for (const Positions& rows : {screening_rows(study.rows()), study.rows()}) {
    std::vector<Suspect> suspects = suspects_among(gap, faults);
    std::erase_if(suspects,
                  [&](const Suspect& each) { return std::ranges::count(found, each.fault) > 0; });
    run_suspects(
        study, base, suspects, std::vector(suspects.size(), rows), [&](Index i, Rerun& rerun) {
          const bool chooses_otherwise = rerun.other_choices > 1;
          if (chooses_otherwise ||
              (!study.is_of_choice() && std::ranges::max(study.distances(rerun, base, rows)) > 0)) {
            found.push_back(suspects[i].fault);
          }
        });
  }
  return found;
}

}  // namespace step5::noise
