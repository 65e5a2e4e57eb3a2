// Blocks that work together as a cluster.
#pragma once

#include "ref_cuda/kernels/hopper.cuh"

#ifdef STEP5_HOPPER

namespace step5::cuda::kernels {

__device__ inline void sync_cluster() {
  asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
}

// The halves of a sync_cluster() that orders nothing but publish_barriers().
__device__ inline void arrive_at_cluster() {
  asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory");
}
__device__ inline void await_cluster() { asm volatile("barrier.cluster.wait;" ::: "memory"); }

/// A whole warp arrives once at this barrier in each of the first `blocks`, none of which may have
/// ended. A branch here would cost the caller's loop its uniform registers.
__device__ inline void arrive_in_blocks(Barrier& barrier, int blocks) {
  __syncwarp();
  asm volatile(
      "{ .reg .pred mine; .reg .b32 there; setp.lt.s32 mine, %1, %2; "
      "@mine mapa.shared::cluster.u32 there, %0, %1; "
      "@mine mbarrier.arrive.shared::cluster.b64 _, [there]; }" ::"r"(barrier.address()),
      "r"(lane_id()), "r"(blocks)
      : "memory");
}

/// copy_slabs_async() to the same place, and the same barrier, in each of the first `blocks`.
__device__ inline void copy_slabs_to_blocks(void* to, const CUtensorMap& map, SlabPlace first,
                                            Barrier& arrived, int blocks) {
  const std::uint16_t mask = (1 << blocks) - 1;
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
      ".multicast::cluster [%0], [%1, {0, %2, %3, %4}], [%5], %6;" ::"r"(shared_address(to)),
      "l"(&map), "r"(first.row), "r"(first.slab), "r"(first.matrix), "r"(arrived.address()),
      "h"(mask)
      : "memory");
}

}  // namespace step5::cuda::kernels

#endif
