// How one row of a port compares with the oracle's.
#pragma once

#include "conformance/oracle/choice.hpp"

namespace step5 {

/// Sums over elements, for one row or for many.
struct Tally {
  double rows = 0;
  double elements = 0;
  double squared_error = 0;
  double squared_expected = 0;
  double found_times_expected = 0;
  double squared_deviations = 0;  ///< errors beyond the last rounding, over their variance
  double misses = 0;              ///< elements that are not the correctly rounded value
  double expected_misses = 0;
  double flips = 0;         ///< close choices that went the other way
  double region_flips = 0;  ///< those among them that are of regions
  double expected_flips = 0;

  Tally& operator+=(const Tally& other);
  double relative_error() const;
  /// The multiple of the expected values that fits best, if it accounts for most of the error.
  std::optional<double> constant_factor() const;

  // Each of these can hold even though every element and choice is within its own bound.
  bool is_too_noisy() const;
  bool flips_too_often() const;
};

/// The element that is furthest outside its bound. For a choice: the contest, the id left out,
/// the id taken, and the margin between their scores.
struct Mismatch {
  Index column = -1;
  double expected = 0;
  double found = 0;
  double bound = 0;
};

struct RowScore {
  enum class Flaw {
    none,
    not_finite,
    invalid_choice,  ///< no selection of the right size
    too_wide,        ///< values that the tap's format cannot hold
    too_narrow,      ///< only BF16 values in an FP32 tap
    too_far,         ///< further from the expected row than a row of zeros would be
  };

  Flaw flaw = Flaw::none;
  Tally tally;
  std::vector<std::int32_t> outside;  ///< columns, or contests, beyond their bounds
  /// A few large errors in a row that is otherwise right: no change of precision does that.
  bool is_local = false;
  Mismatch worst;

  bool fails() const { return flaw != Flaw::none || !outside.empty() || tally.is_too_noisy(); }
};

/// `across_gap`: some of the row's inputs were not in the trace.
RowScore score_values(const oracle::Arithmetic& a, std::span<const oracle::Uncertain> expected,
                      std::span<const float> found, oracle::Format storage,
                      bool across_gap = false);

RowScore score_choice(const oracle::Recipe& recipe, Index position,
                      const std::vector<oracle::Contest>& contests, std::span<const float> found);

/// How many of the contests' winners a correct port may be expected to replace.
double expected_flips(const std::vector<oracle::Contest>& contests);

}  // namespace step5
