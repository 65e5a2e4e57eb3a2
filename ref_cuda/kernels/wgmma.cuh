// Hopper's form of the primitive: a warpgroup of four warps does dot16 for 64 × N pairs of vectors,
// and goes on while the tensor cores work. Warp w holds rows 16w to 16w + 15 of A and of the sums,
// each laid out as in mma.cuh: sums[j] belongs to rows 8j to 8j + 7 of B.
//
//   begin_products(sums);  wgmma(sums, a, b, add); …  commit_products();  await_products<0>(sums);
//
// Until then the sums, and an A in registers, must be left alone.
#pragma once

#include "ref_cuda/kernels/hopper.cuh"

namespace step5::cuda::kernels {

constexpr int warpgroup_warps = 4;
constexpr int warpgroup_threads = warpgroup_warps * warp_size;
constexpr int warpgroup_rows = warpgroup_warps * a_rows;
/// The values and the steps along a box's row.
constexpr int box_inputs = box_row_bytes / sizeof(Bf16);
constexpr int box_steps = box_inputs / dot16_width;

#ifdef STEP5_HOPPER

/// The shuffle lets the compiler see that a whole warp has the same value.
__device__ inline int warpgroup_id() {
  return __shfl_sync(all_lanes, threadIdx.x / warpgroup_threads, 0);
}

/// Barrier 0 is the whole block's.
__device__ inline void sync_warpgroup(int warpgroup) {
  asm volatile("bar.sync %0, %1;" ::"r"(1 + warpgroup), "n"(warpgroup_threads) : "memory");
}

/// A warpgroup changes its number of registers, a multiple of 8. That takes
/// __launch_bounds__(threads, 1), and each role in a branch that it never leaves.
template <int Registers>
__device__ void release_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(Registers));
}

template <int Registers>
__device__ void claim_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(Registers));
}

/// An operand in shared memory: rows of 128 bytes, permuted as in a Tile, from an address that is a
/// multiple of 1,024. k runs along the rows, or with `Transposed` down them.
template <bool Transposed>
class Descriptor {
 public:
  /// If `Transposed`, an N past 64 goes on in further tiles, `tile_bytes` apart.
  __device__ explicit Descriptor(const void* first_row, unsigned tile_bytes = chunk_bytes)
      : low_((shared_address(first_row) & 0x3FFFF) / chunk_bytes | tile_bytes / chunk_bytes << 16) {
  }

  /// The operand of a later step along k, within the tile.
  __device__ Descriptor step(int index) const {
    return after(index * dot16_width * (Transposed ? box_row_bytes : 2));
  }

  __device__ Descriptor after(int bytes) const {
    Descriptor moved = *this;
    moved.low_ += bytes / chunk_bytes;
    return moved;
  }

  __device__ std::uint64_t bits() const {
    constexpr std::uint64_t eight_rows = 8 * box_row_bytes / chunk_bytes;
    constexpr std::uint64_t swizzled_128 = 1;
    return swizzled_128 << 62 | eight_rows << 32 | low_;
  }

 private:
  std::uint32_t low_;
};

using SharedRows = Descriptor<false>;
using SharedColumns = Descriptor<true>;

/// An A of E4M3 values that are widened to FP16, as its B's must be. They are normal numbers there
/// as in BF16, so the step is the same dot16, and one instruction widens two.
struct Fp16Fragment : Fragment {};

/// Four codes in each word: those of the lower halves, then those of the upper halves.
__device__ inline Fp16Fragment widen_to_fp16(std::uint32_t first, std::uint32_t second) {
  Fp16Fragment f;
  const auto widen_word = [](std::uint32_t codes, std::uint32_t& low, std::uint32_t& high) {
    asm("{ .reg .b16 low, high; mov.b32 {low, high}, %2; "
        "cvt.rn.f16x2.e4m3x2 %0, low; cvt.rn.f16x2.e4m3x2 %1, high; }"
        : "=r"(low), "=r"(high)
        : "r"(codes));
  };
  widen_word(first, f.words[0], f.words[2]);
  widen_word(second, f.words[1], f.words[3]);
  return f;
}

/// encode_e4m3() of both.
__device__ inline std::uint32_t encode_e4m3_pair(float first, float second) {
  std::uint16_t codes;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(codes) : "f"(second), "f"(first));
  return codes;
}

/// Keeps the compiler from moving its own work on these registers across this point.
__device__ inline void pin(Sums& sums) {
  for (float& value : sums.values) asm volatile("" : "+f"(value)::"memory");
}

__device__ inline void pin(Fragment& fragment) {
  for (std::uint32_t& word : fragment.words) asm volatile("" : "+r"(word)::"memory");
}

template <class Registers, int Count>
__device__ void pin(Registers (&array)[Count]) {
#pragma unroll
  for (Registers& registers : array) pin(registers);
}

/// Comes before the first wgmma, and after any other write to the sums or to an A in registers.
template <class... Registers>
__device__ void begin_products(Registers&... written) {
  (pin(written), ...);
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

/// Makes a group of the products since the last commit.
__device__ inline void commit_products() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

/// Waits for all groups but the latest `Pending`.
template <int Pending, class... Registers>
__device__ void await_products(Registers&... finished) {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(Pending) : "memory");
  (pin(finished), ...);
}

// The instruction names every register, so each N needs its own text. STEP5_SUMS_N(f) applies f to
// the numbers of all sums but the first.
// clang-format off
#define STEP5_EIGHT(f, a, b, c, d, e, g, h, i) f(a) f(b) f(c) f(d) f(e) f(g) f(h) f(i)
#define STEP5_SUMS_8(f) f(1) f(2) f(3)
#define STEP5_SUMS_16(f) STEP5_SUMS_8(f) f(4) f(5) f(6) f(7)
#define STEP5_SUMS_32(f) STEP5_SUMS_16(f) STEP5_EIGHT(f, 8, 9, 10, 11, 12, 13, 14, 15)
#define STEP5_SUMS_48(f) STEP5_SUMS_32(f) STEP5_EIGHT(f, 16, 17, 18, 19, 20, 21, 22, 23)
#define STEP5_SUMS_64(f) STEP5_SUMS_48(f) STEP5_EIGHT(f, 24, 25, 26, 27, 28, 29, 30, 31)
#define STEP5_SUMS_80(f) STEP5_SUMS_64(f) STEP5_EIGHT(f, 32, 33, 34, 35, 36, 37, 38, 39)
#define STEP5_SUMS_96(f) STEP5_SUMS_80(f) STEP5_EIGHT(f, 40, 41, 42, 43, 44, 45, 46, 47)
#define STEP5_SUMS_112(f) STEP5_SUMS_96(f) STEP5_EIGHT(f, 48, 49, 50, 51, 52, 53, 54, 55)
#define STEP5_SUMS_128(f) STEP5_SUMS_112(f) STEP5_EIGHT(f, 56, 57, 58, 59, 60, 61, 62, 63)
#define STEP5_SUMS_144(f) STEP5_SUMS_128(f) STEP5_EIGHT(f, 64, 65, 66, 67, 68, 69, 70, 71)
#define STEP5_SUMS_160(f) STEP5_SUMS_144(f) STEP5_EIGHT(f, 72, 73, 74, 75, 76, 77, 78, 79)
#define STEP5_SUMS_192(f) STEP5_SUMS_160(f) \
  STEP5_EIGHT(f, 80, 81, 82, 83, 84, 85, 86, 87) STEP5_EIGHT(f, 88, 89, 90, 91, 92, 93, 94, 95)
#define STEP5_SUMS_256(f) STEP5_SUMS_192(f)              \
  STEP5_EIGHT(f, 96, 97, 98, 99, 100, 101, 102, 103)     \
  STEP5_EIGHT(f, 104, 105, 106, 107, 108, 109, 110, 111) \
  STEP5_EIGHT(f, 112, 113, 114, 115, 116, 117, 118, 119) \
  STEP5_EIGHT(f, 120, 121, 122, 123, 124, 125, 126, 127)
#define STEP5_SUM_NAME(i) ", %" #i
#define STEP5_SUM(i) , "+f"(sums[i / 4].values[i % 4])
#define STEP5_INSTRUCTION(n, type, add, operands)                                \
  "{ .reg .pred add; setp.ne.b32 add, %" #add ", 0; "                            \
  "wgmma.mma_async.sync.aligned.m64n" #n "k16.f32." #type "." #type " "          \
  "{%0" STEP5_SUMS_##n(STEP5_SUM_NAME) "}, " operands "; }"                      \
  : "+f"(sums[0].values[0]) STEP5_SUMS_##n(STEP5_SUM)

#define STEP5_FROM_REGISTERS(A, type, n, i0, i1, i2, i3, i4, i5, i6)                              \
  template <bool Transposed>                                                                      \
  __device__ void wgmma(Sums (&sums)[n / b_rows], const A& a, Descriptor<Transposed> b,           \
                        bool add = true) {                                                        \
    asm volatile(STEP5_INSTRUCTION(n, type, i0, "{%" #i3 ", %" #i4 ", %" #i5 ", %" #i6 "}, %" #i1 \
                                                ", add, 1, 1, %" #i2)                             \
                 : "r"(int{add}), "l"(b.bits()), "n"(int{Transposed}), "r"(a.words[0]),           \
                   "r"(a.words[1]), "r"(a.words[2]), "r"(a.words[3]));                            \
  }

/// sums = A · Bᵀ, or with `add` the next step of their chains. The numbers after N are those of the
/// operands that follow the sums.
#define STEP5_WGMMA(n, i0, i1, i2, i3, i4, i5, i6)                                                \
  template <bool Transposed>                                                                      \
  __device__ void wgmma(Sums (&sums)[n / b_rows], SharedRows a, Descriptor<Transposed> b,         \
                        bool add = true) {                                                        \
    asm volatile(STEP5_INSTRUCTION(n, bf16, i0, "%" #i3 ", %" #i1 ", add, 1, 1, 0, %" #i2)        \
                 : "r"(int{add}), "l"(b.bits()), "n"(int{Transposed}), "l"(a.bits()));            \
  }                                                                                               \
  STEP5_FROM_REGISTERS(Fragment, bf16, n, i0, i1, i2, i3, i4, i5, i6)                             \
  STEP5_FROM_REGISTERS(Fp16Fragment, f16, n, i0, i1, i2, i3, i4, i5, i6)
// clang-format on

STEP5_WGMMA(8, 4, 5, 6, 7, 8, 9, 10)
STEP5_WGMMA(16, 8, 9, 10, 11, 12, 13, 14)
STEP5_WGMMA(32, 16, 17, 18, 19, 20, 21, 22)
STEP5_WGMMA(48, 24, 25, 26, 27, 28, 29, 30)
STEP5_WGMMA(64, 32, 33, 34, 35, 36, 37, 38)
STEP5_WGMMA(80, 40, 41, 42, 43, 44, 45, 46)
STEP5_WGMMA(96, 48, 49, 50, 51, 52, 53, 54)
STEP5_WGMMA(112, 56, 57, 58, 59, 60, 61, 62)
STEP5_WGMMA(128, 64, 65, 66, 67, 68, 69, 70)
STEP5_WGMMA(144, 72, 73, 74, 75, 76, 77, 78)
STEP5_WGMMA(160, 80, 81, 82, 83, 84, 85, 86)
STEP5_WGMMA(192, 96, 97, 98, 99, 100, 101, 102)
STEP5_WGMMA(256, 128, 129, 130, 131, 132, 133, 134)

#endif

}  // namespace step5::cuda::kernels
