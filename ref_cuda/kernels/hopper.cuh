// Hopper's means of moving data: transaction barriers and the bulk copy engine. Kernels that use
// them keep their bodies under STEP5_HOPPER, and are launched only where Queue::hopper is set.
#pragma once

#include <cuda.h>

#include "ref_cuda/kernels/tile.cuh"

#if defined(__CUDA_ARCH_FEAT_SM90_ALL) || !defined(__CUDA_ARCH__)
#define STEP5_HOPPER 1
#endif

namespace step5::cuda::kernels {

constexpr int box_row_bytes = 128;

/// Describes `count` matrices of `rows` rows, `stride` bytes apart, to the copy engine. Elements
/// are two bytes. A box is `box_rows` rows of 128 bytes, and lands as a Tile<box_rows, 128> that is
/// aligned to 1,024 bytes. What lies outside the matrix arrives as zeros.
/// In rows of 64 bytes the chunks are permuted by half the row's number, and in narrower ones not.
CUtensorMap box_map(Operand first, Index rows, int box_rows, Index count = 1, Index stride = 0,
                    int row_bytes = box_row_bytes);

/// Boxes that stand side by side in a matrix, and land one after the other.
struct Slabs {
  int count;
  int rows;
  int row_bytes = box_row_bytes;  ///< divides the pitch
};

/// Like box_map(), for copy_slabs_async().
CUtensorMap slab_map(Operand first, Index rows, Slabs box, Index count = 1, Index stride = 0);

#ifdef STEP5_HOPPER

/// The same object in shared memory, with its address held in a register. The compiler would work
/// it out anew at each use, from a special register that is slow to read. For whole warps.
template <class Object>
__device__ Object& hold_address(Object& shared) {
  return *static_cast<Object*>(
      __cvta_shared_to_generic(__reduce_max_sync(all_lanes, shared_address(&shared))));
}

/// In shared memory. A phase ends when all arrivals and all expected bytes have come.
class Barrier {
 public:
  /// Follow with publish_barriers() and a barrier for the block.
  __device__ void init(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address()), "r"(arrivals)
                 : "memory");
  }

  __device__ void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address()) : "memory");
  }

  __device__ void arrive_expecting(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address()),
                 "r"(bytes)
                 : "memory");
  }

  /// Waits for the end of a phase with this parity. The first phase has parity 0.
  __device__ void wait(int parity) {
    asm volatile(
        "{ .reg .pred ended; again: mbarrier.try_wait.parity.shared::cta.b64 ended, [%0], %1; "
        "@!ended bra again; }" ::"r"(address()),
        "r"(parity)
        : "memory");
  }

  /// Whether wait() would return at once.
  __device__ bool has_ended(int parity) {
    unsigned ended;
    asm volatile(
        "{ .reg .pred ended; mbarrier.test_wait.parity.shared::cta.b64 ended, [%1], %2; "
        "selp.u32 %0, 1, 0, ended; }"
        : "=r"(ended)
        : "r"(address()), "r"(parity)
        : "memory");
    return ended != 0;
  }

  __device__ unsigned address() const { return shared_address(&state_); }

 private:
  std::uint64_t state_;
};

__device__ inline void publish_barriers() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

/// Lets the copy engine and wgmma see what this thread has stored in shared memory.
__device__ inline void publish_shared() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

/// Starts to copy the box at two-byte element `column` of `row`. `map` is a __grid_constant__.
__device__ inline void copy_box_async(void* to, const CUtensorMap& map, int column, int row,
                                      int matrix, Barrier& arrived) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes "
      "[%0], [%1, {%2, %3, %4}], [%5];" ::"r"(shared_address(to)),
      "l"(&map), "r"(column), "r"(row), "r"(matrix), "r"(arrived.address())
      : "memory");
}

struct SlabPlace {
  int slab;
  int row;
  int matrix;
};

/// What is read only once should leave the cache before anything else does.
__device__ inline std::uint64_t cache_policy(bool read_once) {
  std::uint64_t policy;
  if (read_once) {
    asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
  } else {
    asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(policy));
  }
  return policy;
}

__device__ inline void copy_slabs_async(void* to, const CUtensorMap& map, SlabPlace first,
                                        std::uint64_t policy, Barrier& arrived) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint "
      "[%0], [%1, {0, %2, %3, %4}], [%5], %6;" ::"r"(shared_address(to)),
      "l"(&map), "r"(first.row), "r"(first.slab), "r"(first.matrix), "r"(arrived.address()),
      "l"(policy)
      : "memory");
}

__device__ inline void prefetch_map(const CUtensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map));
}

/// Starts to copy whole chunks.
__device__ inline void copy_bytes_async(void* to, const void* from, int bytes, Barrier& arrived) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::
          "r"(shared_address(to)),
      "l"(from), "r"(bytes), "r"(arrived.address())
      : "memory");
}

#endif

}  // namespace step5::cuda::kernels
