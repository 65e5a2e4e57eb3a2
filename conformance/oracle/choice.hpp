// Choices of experts and regions, judged by their margins.
#pragma once

#include "conformance/oracle/oracle.hpp"

namespace step5::oracle {

/// Candidate ids, ascending.
using Chosen = std::vector<Index>;

/// A pair of candidates that is, or would be, out of order.
struct Inversion {
  Index kept = -1;
  Index dropped = -1;
  /// How far `dropped` is ahead, in standard deviations of the difference. Infinite when the
  /// bounds rule the choice out.
  double deviations = 0;
};

struct Alternative {
  Chosen chosen;
  double deviations;
};

/// One selection: the best `keep` of some uncertain scores.
class Contest {
 public:
  Contest(std::vector<Uncertain> scores, Index keep, bool ties_to_higher = false,
          bool has_free_ties = false);

  const std::vector<Uncertain>& scores() const { return scores_; }
  /// What exact arithmetic chooses.
  const Chosen& winners() const { return winners_; }

  /// The least plausible pair in a choice of the right size.
  Inversion worst_inversion(const Chosen& chosen) const;
  /// Its name in release 0.1.
  Inversion worst_upset(const Chosen& chosen) const { return worst_inversion(chosen); }

  /// The choices that a correct port could make and that are one swap away from `chosen`,
  /// likeliest first. Gives up once there are more than `most`.
  std::vector<Alternative> alternatives(const Chosen& chosen, Index most) const;

  /// For each candidate, the share of a swap's variance that covers its changing sides.
  std::vector<double> doubts() const;

  /// An upper estimate of how many winners a correct port replaces.
  double expected_flips() const;

 private:
  bool outranks(double a, Index a_id, double b, Index b_id) const;
  double deviations(Index kept, Index dropped) const;
  /// For each candidate, the deviations that it is from changing sides.
  std::vector<double> margins() const;
  /// The members and the others, each cut down to those that could change sides.
  std::pair<Chosen, Chosen> near_the_cut(const Chosen& chosen) const;

  std::vector<Uncertain> scores_;
  bool ties_to_higher_;
  bool has_free_ties_;
  Chosen winners_;
};

/// The contests behind one row of a choice: one for experts, and one for each group for regions.
std::vector<Contest> contests_of(const Arithmetic& a, std::span<const Uncertain> input,
                                 Index position);

Index choice_width(const Recipe& recipe);

/// Writes the outcome of contest `index` into a row of the choice's result. `doubts` may be empty.
void write_choice(const Recipe& recipe, Index position, Index index, const Chosen& chosen,
                  const std::vector<double>& doubts, std::span<Uncertain> row);

/// Splits a port's row of ids, in the form of the scalar ops, into one set for each contest.
/// Empty if it is no valid selection: an id out of range or repeated, or the own region missing.
std::optional<std::vector<Chosen>> read_choice(const Recipe& recipe, Index position,
                                               std::span<const float> ids);

}  // namespace step5::oracle
