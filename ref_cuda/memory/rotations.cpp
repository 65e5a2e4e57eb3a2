#include "ref_cuda/memory/rotations.hpp"

#include "ref_cpu/scalar/rope.hpp"

namespace step5::cuda {
namespace {

/// So that few decode steps have to extend a table, and none by much.
constexpr Index rows_ahead = 64;

}  // namespace

Memory Rotations::at(Rope rope, const Places& places) {
  History& table = tables_[{rope.span, rope.theta}];
  const Index built = table.rows().rows();
  // Single ops may ask for any position, which is no reason to build all before it.
  if (!places.consecutive() || places.first() > built) return build(rope, places.on_host()).memory;

  if (places.last() >= built) {
    table.append(stream_, build(rope, position_range(built, places.last() + 1 + rows_ahead)));
  }
  return table.rows().memory.from(places.first() * table.rows().row_bytes());
}

Tensor Rotations::build(Rope rope, const Positions& positions) const {
  const RopeTable table(rope);
  Rows rows(positions, rope.span);
  for (Index row = 0; row < rows.size(); ++row) {
    auto out = rows[row].begin();
    for (const auto [cosine, sine] : table.at(positions[row])) {
      *out++ = cosine;
      *out++ = sine;
    }
  }
  return upload(stream_, rows, DType::f32);
}

}  // namespace step5::cuda
