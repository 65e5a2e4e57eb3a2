// How much noise a port may be granted beyond what its profile declares.
#pragma once

#include "conformance/noise/assessment.hpp"

namespace step5::noise {

/// The roughness at which noise is as large as the error of the failure's better rows, as far as
/// the port has earned it. More than roundings give needs a quantiser that reproduces some of the
/// error: a wrong function can be as large and as even as 8-bit noise.
float earned_roughness(const Gap& gap, const Edits& given, const Positions& rows,
                       const Assessment& failure);

}  // namespace step5::noise
