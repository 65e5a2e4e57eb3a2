// The vision tower's ops in which each element, or each pair, is a formula of its own.
#include "ref_cuda/kernels/vectors.cuh"

namespace step5::cuda::kernels {
namespace {

template <int Length, class Formula>
__global__ void runs_kernel(unsigned runs, unsigned row_runs, Bf16* y, Index pitch,
                            Formula formula) {
  begin_kernel();
  const unsigned run = blockIdx.x * tabulate_threads + threadIdx.x;
  if (run >= runs) return;
  const Index row = run / row_runs;
  const int column = run % row_runs * Length;
  store_run(formula.template at<Length>(row, column), y + row * pitch + column);
}

/// Fills y with formula.at(row, column), in wide runs if `is_wide` and otherwise in runs of
/// `Least`.
template <int Least = 1, class Formula>
void fill_runs(const Queue& queue, Index rows, Index width, bool is_wide, Bf16* y, Index pitch,
               Formula formula) {
  const Index row_runs = width / (is_wide ? wide_run : Least);
  if (rows * row_runs > INT_MAX) check(cudaErrorInvalidConfiguration, "counting elements");
  launch(queue, {ceil_div(rows * row_runs, tabulate_threads), tabulate_threads},
         is_wide ? runs_kernel<wide_run, Formula> : runs_kernel<Least, Formula>,
         static_cast<unsigned>(rows * row_runs), static_cast<unsigned>(row_runs), y, pitch,
         formula);
}

struct Copied {
  template <int Length>
  __device__ Run<float, Length> at(Index row, int column) const {
    return load_run<Length>(x, row * pitch + first + column);
  }

  Floats x;
  Index pitch;
  Index first;
};

struct Scaled {
  template <int Length>
  __device__ Run<float, Length> at(Index row, int column) const {
    const auto values = load_run<Length>(x + row * width + column);
    const auto factors = load_run<Length>(gamma + column);
    return make_run<Length>([&](int i) { return values.values[i] * factors.values[i]; });
  }

  const Bf16* x;
  const float* gamma;
  Index width;
};

struct Added {
  template <int Length>
  __device__ Run<float, Length> at(Index /*row*/, int column) const {
    const auto first = load_run<Length>(a + column);
    const auto second = load_run<Length>(b + column);
    return make_run<Length>([&](int i) { return first.values[i] + second.values[i]; });
  }

  const Bf16* a;
  const Bf16* b;
};

struct Activated {
  template <int Length>
  __device__ Run<float, Length> at(Index /*row*/, int column) const {
    const auto values = load_run<Length>(x + column);
    return make_run<Length>([&](int i) { return step5::quick_gelu(values.values[i]); });
  }

  const Bf16* x;
};

struct Rotated {
  template <int Length>
  __device__ Run<float, Length> at(Index row, int column) const {
    auto run = load_run<Length>(x + row * width + column);
    const int patch = static_cast<int>(rows[row]);
#pragma unroll
    for (int i = 0; i < Length; i += 2) {
      const int pair = (column + i) / 2;
      const int coordinate = pair / quarter % 2 == 0 ? patch % grid : patch / grid;
      rotate_narrowly(run.values[i], run.values[i + 1],
                      table[coordinate * quarter + pair % quarter]);
    }
    return run;
  }

  const Bf16* x;
  RowPositions rows;
  const Rotation* table;
  int width;
  int grid;
  int quarter;
};

}  // namespace

void copy_columns(const Queue& queue, Floats x, Index rows, Index x_pitch, Index first, Index width,
                  Bf16* y, Index y_pitch) {
  const bool is_wide = allow_wide_runs(width | x_pitch | first | y_pitch, x.data, y);
  fill_runs(queue, rows, width, is_wide, y, y_pitch, Copied{x, x_pitch, first});
}

void scale_columns(const Queue& queue, const Bf16* x, const float* gamma, Index rows, Index width,
                   Bf16* y) {
  fill_runs(queue, rows, width, allow_wide_runs(width, x, gamma, y), y, width,
            Scaled{x, gamma, width});
}

void add_narrowly(const Queue& queue, const Bf16* a, const Bf16* b, Index count, Bf16* y) {
  fill_runs(queue, 1, count, allow_wide_runs(count, a, b, y), y, 0, Added{a, b});
}

void quick_gelu(const Queue& queue, const Bf16* x, Index count, Bf16* y) {
  fill_runs(queue, 1, count, allow_wide_runs(count, x, y), y, 0, Activated{x});
}

void add_positions(const Queue& queue, const Bf16* x, RowPositions rows, Index width, Index grid,
                   const float* table, Index table_grid, Bf16* y) {
  tabulate<1>(queue, y, rows.count * width, [=] __device__(Index i) {
    const Index patch = rows[i / width];
    return x[i] + position_value(table + i % width, width, table_grid,
                                 Between(patch / grid, grid, table_grid),
                                 Between(patch % grid, grid, table_grid));
  });
}

void rotate_on_grid(const Queue& queue, const Bf16* x, RowPositions rows, Index width, Index grid,
                    const Rotation* table, Index dim, Bf16* y) {
  fill_runs<2>(queue, rows.count, width, allow_wide_runs(width, x, y), y, width,
               Rotated{x, rows, table, static_cast<int>(width), static_cast<int>(grid),
                       static_cast<int>(dim / 4)});
}

void gather_windows(const Queue& queue, const Bf16* x, const int* sources, Index windows,
                    Index channels, Bf16* y) {
  constexpr int cells = 9;
  tabulate(queue, y, windows * channels * cells, [=] __device__(Index i) -> float {
    const int source = sources[i / cells / channels * cells + i % cells];
    return source < 0 ? 0.0F : x[source * channels + i / cells % channels];
  });
}

}  // namespace step5::cuda::kernels
