#pragma once

#include <cstdint>

// Marks arithmetic that is compiled for both the host and the device, so that it exists once.
#ifdef __CUDACC__
#define STEP5_HOST_DEVICE __host__ __device__
#else
#define STEP5_HOST_DEVICE
#endif

namespace step5 {

/// Every size, offset and position. One expert stack already exceeds 2^31 elements.
using Index = std::int64_t;

STEP5_HOST_DEVICE constexpr Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }

}  // namespace step5
