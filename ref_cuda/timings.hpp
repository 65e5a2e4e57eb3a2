// The speed of single kernels, for `step5 bench`. Each is first checked against the bits of the cpu
// back end, and an EnvironmentError reports a difference. This header needs no CUDA Toolkit.
#pragma once

#include <string>
#include <vector>

namespace step5::cuda {

/// Medians, measured on the device.
struct Timing {
  std::string work;
  double seconds = 0;
  double bytes = 0;         ///< the fewest that must pass through device memory
  double operations = 0;    ///< on the tensor cores; two for a multiply-add
  std::string peer;         ///< empty if the peer is measured elsewhere
  double peer_seconds = 0;  ///< NaN if the peer cannot run here
};

}  // namespace step5::cuda
