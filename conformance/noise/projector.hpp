// The oracle's long products on an FP32 machine.
#pragma once

#include "conformance/noise/workbench.hpp"
#include "conformance/oracle/oracle.hpp"

namespace step5::noise {

/// The workbench must outlive the result.
oracle::Projector projector_on(Workbench& bench);

}  // namespace step5::noise
