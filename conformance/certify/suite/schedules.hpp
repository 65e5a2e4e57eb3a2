// The cases that put a port through what a server does to it.
#pragma once

#include "conformance/certify/suite/areas.hpp"

namespace step5::certify {

/// Those that every port must answer come first.
std::vector<ModelCase> serving_cases(std::string_view area, bool real_widths);

}  // namespace step5::certify
