// A block's loads of one segment's keys and values, with few instructions ahead of the first.
#pragma once

#include "ref_cuda/kernels/attention/result.cuh"
#include "ref_cuda/kernels/hopper.cuh"

namespace step5::cuda::kernels {

constexpr int loader_threads = 256;

#ifdef STEP5_HOPPER

/// One thread's share of a segment's loads: the same chunk of each tile, for half a region.
class Loader {
 public:
  static constexpr int rows = segment_size * SlotTile::row_chunks / loader_threads;
  static_assert(release_region % rows == 0);

  __device__ static int first_slot() { return threadIdx.x / SlotTile::row_chunks * rows; }
  __device__ static int column() { return threadIdx.x % SlotTile::row_chunks; }

  /// `key` is in this thread's first slot.
  __device__ Loader(const Attention& a, int group, int key, SlotRange visible)
      : step_(static_cast<int>(a.heads.groups) * row_bytes),
        offset_(Index{key - static_cast<int>(a.first_key)} * step_ +
                (group * row_bytes + column() * chunk_bytes)),
        visible_(visible) {}

  /// Like prefetch_line(), a whole row for each thread.
  __device__ void prefetch_rows(const Attention& a) const {
    const int row = column() % rows;
    if (!visible_.contains(first_slot() + row)) return;
    const std::byte* from =
        (column() < rows ? a.keys : a.values).data + offset_ + row * step_ - column() * chunk_bytes;
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "n"(row_bytes));
  }

  __device__ void request(SlotTile (&tiles)[head_tiles], Operand source) const {
#pragma unroll
    for (int n = 0; n < rows * head_tiles; ++n) {
      const int row = n / head_tiles;
      copy_chunk_async(tiles[n % head_tiles].chunk(first_slot() + row, column()),
                       source.data + offset_ + row * step_ + n % head_tiles * SlotTile::row_bytes,
                       visible_.contains(first_slot() + row));
    }
    commit_copies();
  }

 private:
  static constexpr int row_bytes = release_head_dim * sizeof(Bf16);

  int step_;
  Index offset_;
  SlotRange visible_;
};

#endif

}  // namespace step5::cuda::kernels
