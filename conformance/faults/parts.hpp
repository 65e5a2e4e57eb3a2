// The catalogue's rows for the parts beside the text model.
#pragma once

#include "conformance/faults/catalogue.hpp"

namespace step5 {

std::vector<Fault> prediction_faults();
std::vector<Fault> tower_faults();

}  // namespace step5
