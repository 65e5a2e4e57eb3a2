// How long a check will take.
#pragma once

#include "conformance/replay/evidence.hpp"
#include "ref_cpu/fp32/machine.hpp"

namespace step5::noise {

/// If it passes. Zero for a check that is too small to be worth a trial of the machine, which is
/// the host's if it is null.
double seconds_for(const Evidence& evidence, const Demand& targets,
                   const std::shared_ptr<fp32::Machine>& machine);

}  // namespace step5::noise
