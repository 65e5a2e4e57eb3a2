// Tests the port's error along the effect of each known wrong function.
#pragma once

#include "conformance/noise/study.hpp"

namespace step5::noise {

/// A catalogued fault, or a product that leaves out its last inputs.
struct Suspect {
  const Fault* fault = nullptr;
  Edits edits;
};

/// A suspect that the port's rows lean toward.
struct Lead {
  Suspect suspect;
  Estimate estimate;  ///< 1 for a port that has the fault, 0 for one that does not
  double deviations = 0;
  bool is_by_choices = false;  ///< found in the close choices, and not in the values
  Positions rows;
};

struct Directions {
  std::vector<Lead> leads;  ///< strongest first
  /// The faults that these rows would have shown.
  std::vector<const Fault*> ruled_out;
  /// Those that change nothing in them.
  std::vector<const Fault*> idle;
  std::vector<Suspect> hinted;  ///< more rows might make leads of them
};

/// The first form of each wrong function that can occur in the gap, and the lost blocks of K.
std::vector<Suspect> wrong_suspects(const Gap& gap);

/// In the study's present rows, whose errors must be of the noise's size.
Directions test_directions(Study& study, const std::vector<Suspect>& suspects);

/// Those of `faults` that would make the study's present rows fail by size, or by their type.
std::vector<const Fault*> too_large_to_miss(Study& study, const std::vector<const Fault*>& faults);

/// Those of `faults` that change any of the study's present rows.
std::vector<const Fault*> changing_any_bit(Study& study, const std::vector<const Fault*>& faults);

}  // namespace step5::noise
