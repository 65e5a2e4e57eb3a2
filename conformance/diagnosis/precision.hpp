// Whether a failure is that of another precision: of such a size, and without any structure.
#pragma once

#include "conformance/diagnosis/known_op.hpp"

namespace step5 {

/// Why no precision explains a failure.
struct Objection {
  std::string note;  ///< empty where the size of the error, or a flaw, says enough
  /// The rows that are too far off, or stand out from the others.
  Positions rows;
  const Fault* fault = nullptr;  ///< a wrong function, all of whose effect is in the error
};

/// Empty if the failure is `approximate`. `failure` is under the fault that is `supposed`, if any.
std::optional<Objection> objection_to_precision(const KnownOp& op, const Judgement& failure,
                                                const Variant* supposed = nullptr);

}  // namespace step5
