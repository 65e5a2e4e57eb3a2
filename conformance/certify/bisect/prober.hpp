// Spends the budget: runs the port, judges its answer, and keeps the record.
#pragma once

#include "conformance/certify/bisect/bisect.hpp"
#include "conformance/certify/bisect/observation.hpp"

namespace step5::certify {

class Prober {
 public:
  Prober(Driver& driver, const Model& model, const BisectOptions& options, Bisection& result)
      : driver_(driver), model_(model), options_(options), result_(result) {}

  /// Zero once the port has failed.
  Index runs_left() const;
  bool was_refused() const { return was_refused_; }
  /// Of a long prompt only some rows are asked for. From now on these are among them.
  void include_rows(const Positions& rows) { rows_ = united(rows_, rows); }
  Index rows_for(Sequence sequence) const;

  /// Empty without a run left, or without an answer. Only `layers` are judged, if given. `purpose`
  /// is one word, and `asked` describes the taps.
  std::optional<Observation> observe(std::string_view purpose, std::string asked, Sequence sequence,
                                     const std::optional<Positions>& layers);
  /// Adds to what the record says of the latest run.
  void remark(std::string_view text) { result_.runs.back().result += text; }

 private:
  void choose_rows(Sequence& sequence) const;

  Driver& driver_;
  const Model& model_;
  const BisectOptions& options_;
  Bisection& result_;
  Positions rows_;
  bool was_refused_ = false;
};

}  // namespace step5::certify
