// Judges a port's trace by replay. docs/bounds.md explains how.
#pragma once

#include "conformance/report/report.hpp"
#include "golden/trace.hpp"

namespace step5 {

struct CheckOptions {
  /// Judge only the taps of these layers.
  std::optional<Positions> layers;
  /// Off: judge only the rows whose inputs are in the trace.
  bool fills_gaps = true;
  /// Off: put even the project's own traces before the oracle. The verdict is then never `exact`.
  bool tries_exact = true;
  /// Leave out the taps after the first that is wrong.
  bool fail_fast = false;
  bool coverage = true;
  bool drift = false;
};

Report check(const Model& model, const Trace& trace, const CheckOptions& options = {});

}  // namespace step5
