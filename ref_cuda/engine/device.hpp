#pragma once

#include "ref_cuda/cuda.hpp"

namespace step5::cuda {

/// Whether this mode computes dot16 on the ordinary cores of this device. The first call for
/// `probed` runs the probe. An EnvironmentError when the back end cannot run.
bool needs_emulation(Dot16 mode);

/// The probe: `count` hard cases go through each tensor-core instruction that kernels use on this
/// device. Gives the number of results that are not dot16's.
Index probe_mismatches(Index count);

}  // namespace step5::cuda
