// One trace of a port, judged.
#pragma once

#include "conformance/certify/protocol/wanted.hpp"

namespace step5::certify {

struct Observation {
  Model model;  ///< with the port's own weights
  std::shared_ptr<const Trace> trace;
  RowsByTap given;  ///< the rows of the trace that count
  Sequence asked;
  Path weights;  ///< the overlay that the reply named
  Report report;
  /// The worst finding, if the trace falls short of the required verdict.
  std::optional<Finding> finding;

  Index length() const { return std::ssize(trace->tokens()); }
  const Positions& rows_of(TapId id) const;
  /// The taps that were missing on the way to the first failing row: none if one op is left.
  std::set<TapId> gap_before(const Finding& failure) const;
};

/// The finding of the report's verdict, if that is worse than `required`. For a trace that is
/// conformant, it is the first value whose bits are not the reference's.
std::optional<Finding> shortfall_of(const Report& report, Verdict required, const Model& model,
                                    const Trace& trace, const RowsByTap& given);

}  // namespace step5::certify
