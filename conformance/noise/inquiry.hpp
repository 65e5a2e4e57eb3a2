// Tries suspects on one failure across a gap, under one supposition.
#pragma once

#include "conformance/faults/parameters.hpp"
#include "conformance/noise/assessment.hpp"
#include "conformance/report/pattern.hpp"

namespace step5::noise {

constexpr Index screened_rows = 3;
constexpr Index confirming_rows = 16;

struct Candidate {
  Suspect suspect;
  double error_left = 1;  ///< as a share of the failure's, in the screened rows
};

/// `left` is what was estimated with the part already scaled by `factor`.
Measurement measurement_of(const PartFactor& part, double factor, const Estimate& left);

class Inquiry {
 public:
  Inquiry(const Gap& gap, const Supposition& supposed, const Positions& rows,
          const Assessment& failure, Index rows_to_screen = screened_rows);

  /// The suspects that leave no more than noise: the best, and those that cannot be told from it.
  std::vector<Suspect> causes_among(const std::vector<Suspect>& suspects);
  /// A wrong rule of choice may give the port's rows only together with flips, which screening does
  /// not follow. It fails some rows and leaves the others alone.
  void add_rules_of_choice(const std::vector<Suspect>& suspects, std::vector<Suspect>& causes);
  /// The parameter whose value alone leaves no more than noise. Given a cause, only those of its op
  /// are tried.
  std::optional<ParameterFit> parameter_beside(const Suspect* cause);
  /// A cause may be an extreme value of a parameter, and fit all but the rows that tell them apart.
  std::optional<ParameterFit> parameter_in_place_of(const Suspect& cause);
  /// A fault that is no larger than the noise cannot lower the error much. It is the cause if all
  /// of its effect is there, and no part explains more.
  const Lead* faint_cause() const;
  /// The first estimate ignores what the part does to the rest of the layer, so it is supposed and
  /// measured again. Says whether that leaves no more than noise.
  bool measure(const PartFactor& part, Measurement& measured);

 private:
  bool is_confined() const;
  Supposition with(const Edits& more) const;
  /// Choices may be likelier under a fault than without it, and still come from a third rule.
  bool leaves_nothing(const Lead& lead) const;
  /// The first that has the parameter, and that the cause edits if there is one.
  std::optional<NodeId> node_with(const Parameter& parameter, const Suspect* cause) const;
  bool has_flaw(RowScore::Flaw flaw) const;
  /// Shows each suspect's rerun of a few failing rows, with its error as a share of the base's.
  void compare_with_base(const std::vector<Suspect>& suspects,
                         const std::function<void(Index, double, const Rerun&)>& visit);
  /// The squares of those shares.
  ErrorsUnder errors_left();
  /// Those that bring those rows nearer to the port's, best first.
  std::vector<Candidate> screen(const std::vector<Suspect>& suspects);
  bool is_confirmed(const Suspect& suspect);

  const Gap& gap_;
  const Supposition& supposed_;
  const Assessment& failure_;
  Index rows_to_screen_;
  Positions failing_;
  Positions witnesses_;
  Positions rows_;
  std::optional<Study> study_;
};

}  // namespace step5::noise
