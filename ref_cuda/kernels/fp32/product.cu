// A block of 16 × 16 threads takes a tile of rows and 128 outputs, 16 steps of k at a time. While
// it multiplies one stage in shared memory, the next is on its way through registers.
#include <cuda_fp8.h>

#include "ref_cuda/kernels/fp32/fp32.hpp"
#include "ref_cuda/kernels/launch.cuh"

namespace step5::cuda::kernels {
namespace {

constexpr int tile_outputs = 128;
constexpr int stage_depth = 16;
constexpr int tile_threads = 256;
constexpr int run_length = 8;  ///< the consecutive k of one row that a thread fetches

/// One run, as stored. It is widened only when it has arrived.
template <class Code>
struct alignas(sizeof(Code) == 1 ? 8 : 16) Run {
  Code codes[run_length];
};

__device__ float widened(float code) { return code; }
__device__ float widened(std::uint16_t code) { return decode_bf16(code); }
__device__ float widened(std::uint8_t code) {
  return __half2float(__nv_cvt_fp8_to_halfraw(code, __NV_E4M3));
}

/// Two neighbouring threads fetch the two runs of one row. This sends them to different banks.
__device__ int column_in_stage(int step, int line) { return step < run_length ? line : line ^ 16; }

/// Fetches the runs of one row, with zeros past its end.
template <class Code>
class RowReader {
 public:
  __device__ RowReader(const Code* row, int depth, Index stride, bool swaps_pairs)
      : row_(row), stride_(stride), depth_(depth), swap_(swaps_pairs ? 1 : 0) {
    const bool is_aligned = reinterpret_cast<std::uintptr_t>(row) % alignof(Run<Code>) == 0;
    is_plain_ = is_aligned && stride == 1 && !swaps_pairs;
  }

  __device__ Run<Code> operator()(int k) const {
    if (is_plain_ && k + run_length <= depth_) return *reinterpret_cast<const Run<Code>*>(row_ + k);
    Run<Code> run;
#pragma unroll
    for (int i = 0; i < run_length; ++i) {
      run.codes[i] = k + i < depth_ ? row_[((k + i) ^ swap_) * stride_] : Code{};
    }
    return run;
  }

 private:
  const Code* row_;
  Index stride_;
  int depth_;
  int swap_;
  bool is_plain_;
};

template <int Count>
struct alignas(4 * Count) Lot {
  float values[Count];
};

template <int Rows, class Code>
__global__ void __launch_bounds__(tile_threads, 2) product_kernel(Fp32Tiles tiles) {
  // A thread's rows and outputs come in lots, which it reads from shared memory at once.
  constexpr int own_rows = Rows / 16;
  constexpr int row_lot = least(own_rows, 4);
  __shared__ __align__(16) float inputs[2][stage_depth][Rows];
  __shared__ __align__(16) float weights[2][stage_depth][tile_outputs];
  begin_kernel();

  const Fp32Tile tile = tiles.tiles[blockIdx.x];
  const fp32::Product& product = tiles.products[tile.product];
  const int first_output = blockIdx.y * tile_outputs;
  const int outputs = product.outputs;
  const int depth = product.depth;
  if (first_output >= outputs) return;
  const int rows = least(product.rows - tile.first_row, Rows);
  const Index first_row = product.first_row + tile.first_row;

  // Past the edges the last row or output is fetched again, and its sums are dropped.
  const int line = threadIdx.x / 2;
  const int run_start = threadIdx.x % 2 * run_length;
  const int column = column_in_stage(run_start, line);
  const int n = least(first_output + line, outputs - 1);
  const RowReader<float> read_x(tiles.x[first_row + least(line, rows - 1)], depth, 1, false);
  const RowReader<Code> read_w(
      reinterpret_cast<const Code*>(product.w.data) + n * product.w.output_stride, depth,
      product.w.depth_stride, product.w.swaps_pairs);
  const bool needs_finishing = product.w.needs_finishing();
  Run<float> x;
  Run<Code> w;
  float scale = 1;
  const auto fetch = [&](int k) {
    if (line < Rows) x = read_x(k + run_start);
    w = read_w(k + run_start);
    if (k % fp8_block == 0) scale = product.w.scale_of(n, k);
  };
  const auto store = [&](int stage) {
#pragma unroll
    for (int i = 0; i < run_length; ++i) {
      if (line < Rows) inputs[stage][run_start + i][column] = x.codes[i];
      weights[stage][run_start + i][column] = widened(w.codes[i]) * scale;
    }
    if (needs_finishing) {
#pragma unroll 1
      for (int i = run_start; i < run_start + run_length; ++i) {
        weights[stage][i][column] = product.w.finished(weights[stage][i][column]);
      }
    }
    __syncthreads();
  };

  // A warp is 4 × 8 threads, so that it reads few distinct words.
  const int down = warp_id() / 2 * 4 + lane_id() / 8;
  const int across = warp_id() % 2 * 8 + lane_id() % 8;
  const auto row_of = [&](int i) { return (i / row_lot * 16 + down) * row_lot + i % row_lot; };
  const auto output_of = [&](int j) { return (j / 4 * 16 + across) * 4 + j % 4; };
  const bool has_rows = Rows == 128 || row_of(0) < rows;
  float sums[own_rows][8] = {};
  fetch(0);
  store(0);
  for (int k = 0, stage = 0; k < depth; k += stage_depth, stage ^= 1) {
    const bool has_next = k + stage_depth < depth;
    if (has_next) fetch(k + stage_depth);
#pragma unroll
    for (int step = 0; has_rows && step < stage_depth; ++step) {
      Lot<row_lot> a[own_rows / row_lot];
      Lot<4> b[2];
#pragma unroll
      for (int i = 0; i < own_rows; i += row_lot) {
        a[i / row_lot] = reinterpret_cast<const Lot<row_lot>&>(
            inputs[stage][step][column_in_stage(step, row_of(i))]);
      }
#pragma unroll
      for (int j = 0; j < 8; j += 4) {
        b[j / 4] = reinterpret_cast<const Lot<4>&>(
            weights[stage][step][column_in_stage(step, output_of(j))]);
      }
#pragma unroll
      for (int i = 0; i < own_rows; ++i) {
#pragma unroll
        for (int j = 0; j < 8; ++j) {
          sums[i][j] = fmaf(a[i / row_lot].values[i % row_lot], b[j / 4].values[j % 4], sums[i][j]);
        }
      }
    }
    if (has_next) store(stage ^ 1);
  }

#pragma unroll
  for (int i = 0; i < own_rows; ++i) {
    if (row_of(i) >= rows) continue;
    float* y = tiles.y[first_row + row_of(i)] + first_output;
#pragma unroll
    for (int j = 0; j < 8; ++j) {
      if (first_output + output_of(j) < outputs) y[output_of(j)] = sums[i][j];
    }
  }
}

template <int Rows>
void launch_height(const Queue& queue, const Fp32Tiles& tiles) {
  const Grid grid{.blocks = tiles.count,
                  .threads = tile_threads,
                  .copies_y = static_cast<int>(ceil_div(tiles.most_outputs, tile_outputs))};
  launch(queue, grid,
         tiles.type == DType::e4m3   ? product_kernel<Rows, std::uint8_t>
         : tiles.type == DType::bf16 ? product_kernel<Rows, std::uint16_t>
                                     : product_kernel<Rows, float>,
         tiles);
}

}  // namespace

void multiply_tiles(const Queue& queue, const Fp32Tiles& tiles) {
  if (tiles.rows == fp32_tile_rows[0]) return launch_height<fp32_tile_rows[0]>(queue, tiles);
  if (tiles.rows == fp32_tile_rows[1]) return launch_height<fp32_tile_rows[1]>(queue, tiles);
  launch_height<fp32_tile_rows[2]>(queue, tiles);
}

}  // namespace step5::cuda::kernels
