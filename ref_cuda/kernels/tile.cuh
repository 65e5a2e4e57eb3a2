// The way of operands to the tensor cores: asynchronous copies into a ring of shared-memory tiles,
// and fragments out of them.
#pragma once

#include "ref_cuda/kernels/mma.cuh"

namespace step5::cuda::kernels {

__device__ inline unsigned shared_address(const void* pointer) {
  return static_cast<unsigned>(__cvta_generic_to_shared(pointer));
}

/// Writes zeros, and reads nothing, unless `present`.
__device__ inline void copy_chunk_async(uint4* to, const std::byte* from, bool present) {
  asm volatile(
      "{ .reg .pred absent; setp.eq.u32 absent, %2, 0; "
      "cp.async.cg.shared.global [%0], [%1], 16, absent; }" ::"r"(shared_address(to)),
      "l"(from), "r"(unsigned{present})
      : "memory");
}

__device__ inline void copy_float_async(float* to, const float* from) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(shared_address(to)), "l"(from)
               : "memory");
}

/// Makes a group of this thread's copies since the last commit.
__device__ inline void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

/// Waits for all of this thread's groups but the latest `Pending`.
template <int Pending>
__device__ void await_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(Pending) : "memory");
}

/// Those that were not committed too.
__device__ inline void await_all_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

/// Each eight lanes give the addresses of eight chunks, which become one word of every lane.
__device__ inline Fragment load_fragment(unsigned address) {
  Fragment f;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(f.words[0]), "=r"(f.words[1]), "=r"(f.words[2]), "=r"(f.words[3])
               : "r"(address)
               : "memory");
  return f;
}

/// The same, with each 8 × 8 values transposed.
__device__ inline Fragment load_transposed_fragment(unsigned address) {
  Fragment f;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(f.words[0]), "=r"(f.words[1]), "=r"(f.words[2]), "=r"(f.words[3])
               : "r"(address)
               : "memory");
  return f;
}

/// A row's chunks are permuted by its number, so that a column of eight meets every bank once.
template <int Rows, int RowBytes>
class alignas(128) Tile {
 public:
  static constexpr int rows = Rows;
  static constexpr int row_bytes = RowBytes;
  static constexpr int row_chunks = RowBytes / chunk_bytes;
  static_assert(row_chunks % 8 == 0);

  __device__ uint4* chunk(int row, int column) { return &chunks_[row][column ^ (row & 7)]; }
  __device__ const uint4* chunk(int row, int column) const {
    return &chunks_[row][column ^ (row & 7)];
  }

  /// 16 rows of the 32 bytes numbered `column`.
  __device__ Fragment load_a(int first_row, int column) const {
    return load_fragment(lane_chunk(first_row + lane_id() % 16, 2 * column + lane_id() / 16));
  }

  /// 8 rows of the 64 bytes numbered `column`: the Bs of two steps along k.
  __device__ Fragment load_b(int first_row, int column) const {
    return load_fragment(lane_chunk(first_row + lane_id() % 8, 4 * column + lane_id() / 8));
  }

  /// The same bytes as load_a(), with k running down the rows: two Bs of one step.
  __device__ Fragment load_b_transposed(int first_row, int column) const {
    return load_transposed_fragment(
        lane_chunk(first_row + lane_id() % 16, 2 * column + lane_id() / 16));
  }

 private:
  /// Fragments start at multiples of eight rows, so the lane alone gives the permutation.
  __device__ unsigned lane_chunk(int row, int column) const {
    return shared_address(chunks_) + row * RowBytes + (column ^ (lane_id() & 7)) * chunk_bytes;
  }

  uint4 chunks_[Rows][row_chunks];
};

/// One thread's share of filling a tile: the same chunk of one row in each turn.
template <class AnyTile, int Threads>
struct FillShare {
  static constexpr int rows_per_turn = Threads / AnyTile::row_chunks;
  static constexpr int turns = AnyTile::rows / rows_per_turn;
  static_assert(turns * rows_per_turn == AnyTile::rows);

  __device__ static int row(int turn) {
    return threadIdx.x / AnyTile::row_chunks + turn * rows_per_turn;
  }
  __device__ static int column() { return threadIdx.x % AnyTile::row_chunks; }
  __device__ static int offset(int step) {
    return step * AnyTile::row_bytes + column() * chunk_bytes;
  }
};

/// Starts to copy the `step`-th stretch of a tile's width from some rows. `row_of(tile row)` gives
/// the source's row, or −1 for none. Those, and whatever lies past a row's end, become zeros.
template <int Threads, class AnyTile, class RowOf>
__device__ void fill_tile(AnyTile& tile, Operand source, RowOf row_of, int step) {
  using Share = FillShare<AnyTile, Threads>;
  const bool inside = Share::offset(step) < source.pitch;
#pragma unroll 8
  for (int turn = 0; turn < Share::turns; ++turn) {
    const Index row = row_of(Share::row(turn));
    copy_chunk_async(tile.chunk(Share::row(turn), Share::column()),
                     source.row(row >= 0 ? row : 0) + Share::offset(step), inside && row >= 0);
  }
}

/// The same for many steps along the same rows, whose addresses it keeps in registers.
template <class AnyTile, int Threads>
class TileFiller {
  using Share = FillShare<AnyTile, Threads>;

 public:
  template <class RowOf>
  __device__ TileFiller(Operand source, RowOf row_of) : pitch_(static_cast<int>(source.pitch)) {
#pragma unroll
    for (int turn = 0; turn < Share::turns; ++turn) {
      const Index row = row_of(Share::row(turn));
      present_ |= (row >= 0 ? 1U : 0U) << turn;
      rows_[turn] = source.row(row >= 0 ? row : 0);
    }
  }

  __device__ void fill(AnyTile& tile, int step) const {
    const unsigned present = Share::offset(step) < pitch_ ? present_ : 0;
#pragma unroll
    for (int turn = 0; turn < Share::turns; ++turn) {
      copy_chunk_async(tile.chunk(Share::row(turn), Share::column()),
                       rows_[turn] + Share::offset(step), (present >> turn & 1) != 0);
    }
  }

 private:
  const std::byte* rows_[Share::turns];
  unsigned present_ = 0;
  int pitch_;
};

/// Keeps all stages but one on their way while the block works on that one. Every thread calls
/// next() and then refill(), once for each step.
template <class Stage, int Stages, class Fill>
class Pipeline {
 public:
  /// `fill(stage, step)` starts the copies of one step. It is called for a few past the last too.
  __device__ Pipeline(Stage (&stages)[Stages], Fill fill) : stages_(stages), fill_(fill) {
#pragma unroll 1
    for (int i = 0; i < Stages - 1; ++i) refill();
  }

  __device__ const Stage& next() {
    await_copies<Stages - 2>();
    __syncthreads();  // this step has arrived for all, and all are done with the one before
    return stages_[(filled_ + 1) % Stages];
  }

  __device__ void refill() {
    fill_(stages_[filled_ % Stages], filled_);
    commit_copies();
    ++filled_;
  }

  /// Both at once.
  __device__ const Stage& take() {
    const Stage& stage = next();
    refill();
    return stage;
  }

  /// Frees the stages' memory for other uses.
  __device__ void drain() const {
    await_all_copies();
    __syncthreads();
  }

 private:
  Stage* stages_;
  unsigned filled_ = 0;
  Fill fill_;
};

}  // namespace step5::cuda::kernels
