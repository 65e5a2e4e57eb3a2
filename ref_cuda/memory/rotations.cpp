#include "ref_cuda/memory/rotations.hpp"

#include "ref_cpu/scalar/rope.hpp"
#include "ref_cuda/kernels/kernels.hpp"

namespace step5::cuda {
namespace {

/// So that few decode steps have to build a stretch.
constexpr Index rows_ahead = 256;

}  // namespace

Memory Rotations::at(Rope rope, const Places& places) {
  Table& table = tables_[{rope.span, rope.theta}];
  if (table.frequencies.as() == nullptr) {
    table.frequencies = stream_.upload<float>(RopeTable(rope).frequencies());
  }
  if (!places.consecutive()) return build(table, rope, places).memory;

  const Tensor& stretch = table.stretch;
  if (places.first() < stretch.places.first() || places.last() > stretch.places.last()) {
    table.stretch = build(table, rope, Places(places.first(), places.size() + rows_ahead));
  }
  return stretch.memory.from(stretch.places.row_of(places.first()) * stretch.row_bytes());
}

const Rotation* Rotations::on_grid(Index dim, Index grid, float theta) {
  Memory& table = grids_[{dim, grid, theta}];
  if (table.as() == nullptr) table = stream_.upload<Rotation>(grid_rotations(dim, grid, theta));
  return table.as<Rotation>();
}

Tensor Rotations::build(const Table& table, Rope rope, const Places& places) const {
  Tensor rows = allocate(stream_, places, rope.span, DType::f32);
  kernels::rotations(stream_.queue(), table.frequencies.as<float>(), rope.span / 2,
                     places.on_device(), rows.memory.as<Rotation>());
  return rows;
}

}  // namespace step5::cuda
