// The device's side of ref_cpu/fp32: the same operations in the same order, on the ordinary cores.
#pragma once

#include "ref_cpu/fp32/product.hpp"
#include "ref_cpu/fp32/tasks.hpp"
#include "ref_cuda/kernels/types.hpp"

namespace step5::cuda::kernels {

void run_task(const Queue& queue, const fp32::Task& task, Index items);

/// The heights that a tile may have.
constexpr int fp32_tile_rows[] = {32, 64, 128};

/// Some of one product's rows.
struct Fp32Tile {
  int product;
  int first_row;  ///< within the product
};

/// Tiles of one height, whose products have weights of one type.
struct Fp32Tiles {
  const float* const* x;
  float* const* y;
  const fp32::Product* products;
  const Fp32Tile* tiles;
  Index count;
  int rows;
  DType type;
  int most_outputs;
};

void multiply_tiles(const Queue& queue, const Fp32Tiles& tiles);

}  // namespace step5::cuda::kernels
