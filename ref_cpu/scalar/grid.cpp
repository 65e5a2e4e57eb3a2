// The tower's ops that depend on where a patch lies in its tile.
#include "ref_cpu/scalar/rope.hpp"
#include "ref_cpu/scalar/scalar.hpp"

namespace step5::scalar {

// [width] → [width]
Rows apply(const AddPositions& op, const Rows& x) {
  Rows y = x;
  for (Index row = 0; row < y.size(); ++row) {
    Between down(y.position(row) / op.grid, op.grid, op.table_grid);
    const Between across(y.position(row) % op.grid, op.grid, op.table_grid);
    const std::vector<float> near =
        op.table.read(down.low * op.table_grid, (down.high - down.low + 1) * op.table_grid)
            .floats();
    down.high -= std::exchange(down.low, 0);
    for (Index i = 0; i < y.width(); ++i)
      y[row][i] = bf(x[row][i] + position_value(&near[i], y.width(), op.table_grid, down, across));
  }
  return y;
}

// [heads, dim] → [heads, dim]
Rows apply(const GridRope& op, const Rows& x) {
  const std::vector<Rotation> table = grid_rotations(op.dim, op.grid, op.theta);
  const Index quarter = op.dim / 4;
  Rows y = x;
  for (Index row = 0; row < y.size(); ++row) {
    const Index patch = y.position(row);
    for (Index pair = 0; pair < y.width() / 2; ++pair) {
      const Index coordinate = pair / quarter % 2 == 0 ? patch % op.grid : patch / op.grid;
      rotate_narrowly(y[row][2 * pair], y[row][2 * pair + 1],
                      table[coordinate * quarter + pair % quarter]);
    }
  }
  return y;
}

}  // namespace step5::scalar
