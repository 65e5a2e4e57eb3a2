#include "ref_cpu/scalar/rope.hpp"

#include "ref_cpu/formats/math64.hpp"

namespace step5 {
namespace {

Rotation rotation_by(float angle) {
  const auto [sine, cosine] = sine_cosine(angle);
  return {bf(static_cast<float>(cosine)), bf(static_cast<float>(sine))};
}

}  // namespace

RopeTable::RopeTable(Rope rope) {
  for (Index j = 0; j < rope.span / 2; ++j) {
    const float exponent = static_cast<float>(2 * j) * (1.0F / static_cast<float>(rope.span));
    frequencies_.push_back(1.0F / static_cast<float>(power(rope.theta, exponent)));
  }
}

std::vector<Rotation> RopeTable::at(Index position) const {
  std::vector<Rotation> row;
  row.reserve(frequencies_.size());
  for (const float frequency : frequencies_)
    row.push_back(rotation_by(static_cast<float>(position) * frequency));
  return row;
}

std::vector<Rotation> grid_rotations(Index dim, Index grid, float theta) {
  const RopeTable half_head({dim / 2, theta});
  std::vector<Rotation> table;
  for (Index coordinate = 0; coordinate < grid; ++coordinate) {
    for (const float frequency : half_head.frequencies())
      table.push_back(rotation_by(bf(static_cast<float>(coordinate) * frequency)));
  }
  return table;
}

}  // namespace step5
