// An op whose inputs are known, exactly or within bounds: a tap of a trace, or one kernel's output.
#pragma once

#include "conformance/replay/judge.hpp"

namespace step5 {

class KnownOp {
 public:
  /// The rows on which causes are tried.
  struct Witnesses {
    Positions screened;  ///< a few failing ones, to be tried first; may be empty
    Positions failing;
    Positions all;  ///< those, and some that pass
    bool across_gap = false;
  };

  enum class Chance { none, worth_trying, too_costly };

  virtual ~KnownOp() = default;

  virtual Tap tap() const = 0;
  /// Of the op that makes the tap.
  virtual oracle::Recipe recipe() const = 0;
  virtual oracle::Recipe recipe_with(const Variant& fault) const = 0;
  /// Those of the rows whose inputs are all given.
  virtual Positions with_inputs(const Positions& rows) const = 0;
  virtual Witnesses witnesses_among(const Positions& failing) const = 0;
  virtual Chance chance_of(const Variant& fault, const Witnesses& witnesses) const = 0;
  /// `fault` may be null. The result has at least these rows.
  virtual Judgement compare(const Positions& rows, const Variant* fault,
                            oracle::Tolerance tolerance) const = 0;

  // The rest is for an op that is no choice.

  /// Of one row.
  virtual Shape shape() const = 0;
  virtual Rows found(const Positions& rows) const = 0;
  /// Before the last rounding. `fault` may be null.
  virtual oracle::Estimates predict(const Positions& rows, const Variant* fault,
                                    oracle::Tolerance tolerance) const = 0;
  /// At least what the op reads for these rows.
  virtual std::vector<oracle::Estimates> inputs(const Positions& rows) const = 0;
  /// The expert in each slot, if the op reads or makes slots and they are known.
  virtual std::optional<Rows> experts(const Positions& rows) const = 0;
};

}  // namespace step5
