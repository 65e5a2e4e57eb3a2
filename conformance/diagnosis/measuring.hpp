// Measures what the port did to an op, where no catalogued fault gives its rows.
#pragma once

#include "conformance/diagnosis/known_op.hpp"
#include "conformance/report/report.hpp"

namespace step5 {

struct Measuring {
  /// Together they give the port's rows.
  std::vector<Measurement> measured;
  std::vector<std::string> notes;

  /// The notes are made only of an error that has a direction.
  bool shows_other_function() const { return !measured.empty() || !notes.empty(); }
};

/// A parameter, RoPE's positions, lost keys, or a factor on one part.
Measuring measure(const KnownOp& op, const Judgement& failure);

}  // namespace step5
