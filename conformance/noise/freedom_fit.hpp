// Which reading of each freedom a trace follows.
#pragma once

#include "conformance/noise/workbench.hpp"
#include "conformance/profile/freedoms.hpp"
#include "conformance/replay/evidence.hpp"

namespace step5::noise {

struct FreedomFit {
  Freedoms freedoms;
  std::vector<std::string> remarks;  ///< a line for each freedom that the targets depend on
};

/// The evidence's graph must have the reference's readings.
FreedomFit fit_freedoms(const Evidence& evidence, const Demand& targets,
                        const std::shared_ptr<fp32::Machine>& machine);

}  // namespace step5::noise
