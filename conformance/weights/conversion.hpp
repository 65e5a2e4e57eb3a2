// Judges a port's weights against the model's, and names what its conversion did wrong.
#pragma once

#include "conformance/profile/profile.hpp"
#include "conformance/report/report.hpp"
#include "conformance/weights/needs.hpp"

namespace step5 {

/// An entry for each of the tensors that the port gave. `port` has an overlay on a whole model.
std::vector<WeightError> judge_conversion(const Model& port, std::vector<NeededWeight> weights,
                                          const Profile& profile);

/// Every tensor and expert that the model reads.
std::vector<NeededWeight> every_weight(const Model& model);

/// The names of those that the port did not give.
std::vector<std::string> not_given(const Model& port, const std::vector<NeededWeight>& weights);

/// The result of judging weights without a trace.
struct Conversion {
  std::vector<WeightError> errors;  ///< not empty
  std::vector<std::string> missing;

  bool passed() const;
};

std::string json_report(const Conversion& conversion);
std::string terminal_report(const Conversion& conversion, bool verbose);

/// For an implausible tensor. It is placed at the first op that reads it.
Finding finding_for(const WeightError& error, TapId first_use);

}  // namespace step5
