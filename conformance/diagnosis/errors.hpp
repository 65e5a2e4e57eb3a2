// The port's error in an op, element by element, and how it lies along a direction.
#pragma once

#include "conformance/diagnosis/known_op.hpp"

namespace step5 {

using Exact = Table<double>;

/// The least-squares fit of the error by a multiple of one direction.
struct Lean {
  double multiple = 0;
  double standard_error = HUGE_VAL;
  double explained = 0;  ///< of the squared error

  double deviations() const { return std::abs(multiple) / standard_error; }
  /// Whether noise without a direction could not have given it.
  bool is_certain() const;
};

/// Every table here has its rows divided by the size of the expected row, so that a token with huge
/// activations counts for no more than the others.
class Errors {
 public:
  /// `supposed` may be null. It and the op must outlive this.
  Errors(const KnownOp& op, const Positions& rows, const Variant* supposed = nullptr);

  const KnownOp& op() const { return op_; }
  const Positions& rows() const { return error_.positions(); }
  Index width() const { return error_.width(); }
  /// Of a head or a slot; the whole row if it has neither.
  Index part_width() const { return part_width_; }
  double size_of(Index row) const { return sizes_[row]; }

  const Exact& expected() const { return expected_; }
  const Exact& error() const { return error_; }
  /// The variance that other roundings and 8-bit inputs could give.
  const Exact& room() const { return room_; }
  /// The variance that a conformant port could have.
  const Exact& strict_room() const { return strict_room_; }
  double squared_error() const { return squared_error_; }

  /// What the variant would add to the expected rows.
  Exact effect_of(const Variant& variant) const;
  Lean lean_along(const Exact& direction) const;
  /// The relative error that is left when `explained` is taken off the squared one.
  double relative_error(double explained = 0) const;
  /// Whether what is then left is no more than roundings or 8-bit inputs give, and little beside
  /// what was explained.
  bool is_accounted_for(double explained) const;

 private:
  Exact scaled(const oracle::Estimates& rows) const;

  const KnownOp& op_;
  const Variant* supposed_;
  Index part_width_;
  std::vector<double> sizes_;
  Exact smooth_;  // without roundings
  Exact expected_;
  Exact error_;
  Exact room_;
  Exact strict_room_;
  double squared_error_ = 0;
  double squared_expected_ = 0;
};

/// The same rule for any squared error, of which `left` remains.
bool is_accounted_for(double squared_error, double left, double squared_expected);

}  // namespace step5
