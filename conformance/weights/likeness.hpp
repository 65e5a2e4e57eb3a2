// Whether a port's matrix can have been made from another by quantising it.
#pragma once

#include "ref_cpu/model/rows.hpp"

namespace step5 {

/// Sums over some elements of both.
struct WeightSums {
  double squared_error = 0;
  double squared_expected = 0;
  double found_times_expected = 0;
  double fourth_powers = 0;  ///< of the expected ones

  void add(std::span<const float> found, std::span<const float> expected);
  WeightSums& operator+=(const WeightSums& other);
  double relative_error() const;
  /// The multiple of the expected values that fits best.
  double factor() const { return found_times_expected / squared_expected; }
};

/// What no quantiser does, in words; empty if one could have. The rows start at a block's edge.
/// `was_quantised`: the expected values are 8-bit or 4-bit codes times scales.
std::string beyond_quantising(const Rows& found, const Rows& expected, bool was_quantised);

/// The same for a tensor that engines keep as it is.
std::string beyond_copying(const Rows& found, const Rows& expected);

}  // namespace step5
