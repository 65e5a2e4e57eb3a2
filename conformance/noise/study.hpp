// One gap under one supposition: its reruns, and how the port's rows lie among them.
#pragma once

#include "conformance/noise/gap.hpp"
#include "conformance/noise/measures.hpp"

namespace step5::noise {

/// What is supposed about the port. The default is a conformant one.
struct Supposition {
  Edits edits;
  /// It rounds in other places than its profile says: types and close choices prove nothing.
  bool is_loose = false;
  float roughness = 0;
};

class Study {
 public:
  /// `is_second_look`: the noise is that of the worst rerun, and every close choice is tried.
  Study(const Gap& gap, const Supposition& supposed, Index noise_reruns,
        bool is_second_look = false);

  const Gap& gap() const { return gap_; }
  Family& family() { return family_; }
  Choices& choices() { return choices_; }
  bool is_of_choice() const { return recipe_.is_choice(); }
  bool is_second_look() const { return is_second_look_; }

  /// Reruns these usable rows, follows the port's choices in them, and lets the last ones go. What
  /// follows is about these rows.
  const std::vector<RowMeasure>& measure(const Positions& rows);

  /// Takes over the choices that a second look has found in some of the rows.
  void adopt(const Study& closer);

  const Positions& rows() const { return rows_; }
  const std::vector<RowMeasure>& measures() const { return measures_; }
  const RowMeasure& measure_at(Index position) const;
  Rows predicted(const Positions& rows);

  /// Runs children of the base, or of another rerun, a few at a time, and shows each to `visit`
  /// with its number. Their rows are let go after that.
  void run_children(std::vector<Rerun>& children, const std::vector<Positions>& rows,
                    const std::function<void(Index, Rerun&)>& visit);
  /// The rerun's distance from the port in each row.
  std::vector<double> distances(const Rerun& rerun, const Positions& rows);
  /// The same from another rerun, for a target that is no choice.
  std::vector<double> distances(const Rerun& rerun, const Rerun& other, const Positions& rows);

  /// Adds each part of each row of `directions` − `minus` to the fit that `fit_of` gives for it,
  /// times the factor that it gives.
  using FitOf = std::function<std::pair<Projection*, double>(Index row, Index part)>;
  void project(const Value& directions, const Value& minus, const FitOf& fit_of);

 private:
  Workbench& bench() { return gap_.rerunner.bench(); }
  Value result(const Rerun& rerun, const Positions& rows) const;
  /// Σ w·u·u and Σ w·u·v for each part, with u = a − b and v = c − d.
  Rows dots(const Value& a, const Value& b, const Value& c, const Value& d, bool is_weighed = true);
  std::vector<double> distances(const Value& a, const Value& b);
  Value as_dumped(const Rerun& rerun);
  void measure_values();
  void measure_again(const Positions& rechosen);
  void measure_choices();
  void count_flips(RowMeasure& row, NodeId node) const;
  RowScore::Flaw flaw_in(const RowMeasure& row, double port_squares);

  const Gap& gap_;
  Supposition supposed_;
  bool is_second_look_;
  Family family_;
  Choices choices_;
  oracle::Recipe recipe_;

  Positions rows_;
  Value port_;
  Value weights_;
  std::vector<Value> noisy_;
  std::vector<RowMeasure> measures_;
};

/// Tries the close choices of each row that is off, and has the base take those that bring it
/// nearer to the port. Returns the rows that changed.
Positions follow_port(Study& study);

}  // namespace step5::noise
