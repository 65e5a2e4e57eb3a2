// Blocks that work together as a cluster.
#pragma once

#include "ref_cuda/kernels/hopper.cuh"

#ifdef STEP5_HOPPER

namespace step5::cuda::kernels {

__device__ inline void sync_cluster() {
  asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
}

}  // namespace step5::cuda::kernels

#endif
