// Blocks of a cluster that share their copies, and the copy engine's way back to global memory.
#pragma once

#include "ref_cuda/kernels/hopper.cuh"

#ifdef STEP5_HOPPER

namespace step5::cuda::kernels {

__device__ inline void sync_cluster() {
  asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
}

/// Arrives at the barrier that stands in the same place in another block of the cluster.
__device__ inline void arrive_in_block(Barrier& barrier, int rank) {
  asm volatile(
      "{ .reg .b32 there; mapa.shared::cluster.u32 there, %0, %1; "
      "mbarrier.arrive.shared::cluster.b64 _, [there]; }" ::"r"(barrier.address()),
      "r"(rank)
      : "memory");
}

/// copy_box_async() to the same place, and the same barrier, in each of the cluster's blocks.
__device__ inline void broadcast_box_async(void* to, const CUtensorMap& map, int column, int row,
                                           int blocks, Barrier& arrived) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes."
      "multicast::cluster [%0], [%1, {%2, %3, %4}], [%5], %6;" ::"r"(shared_address(to)),
      "l"(&map), "r"(column), "r"(row), "r"(0), "r"(arrived.address()),
      "h"(static_cast<std::uint16_t>((1 << blocks) - 1))
      : "memory");
}

/// Starts to copy a box out. What would lie outside the matrix is dropped.
__device__ inline void store_box_async(const CUtensorMap& map, int column, int row,
                                       const void* from) {
  asm volatile(
      "cp.async.bulk.tensor.3d.global.shared::cta.bulk_group [%0, {%1, %2, %3}], [%4]; "
      "cp.async.bulk.commit_group;" ::"l"(&map),
      "r"(column), "r"(row), "r"(0), "r"(shared_address(from))
      : "memory");
}

/// Waits until all of this thread's stores but the latest `Pending` have left shared memory.
template <int Pending>
__device__ void await_stores() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(Pending) : "memory");
}

}  // namespace step5::cuda::kernels

#endif
