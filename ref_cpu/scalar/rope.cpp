#include "ref_cpu/scalar/rope.hpp"

#include "ref_cpu/formats/math64.hpp"

namespace step5 {

RopeTable::RopeTable(Rope rope) {
  for (Index j = 0; j < rope.span / 2; ++j) {
    const float exponent = static_cast<float>(2 * j) * (1.0F / static_cast<float>(rope.span));
    frequencies_.push_back(1.0F / static_cast<float>(power(rope.theta, exponent)));
  }
}

std::vector<Rotation> RopeTable::at(Index position) const {
  std::vector<Rotation> row;
  row.reserve(frequencies_.size());
  for (const float frequency : frequencies_) {
    const float angle = static_cast<float>(position) * frequency;
    const auto [sine, cosine] = sine_cosine(angle);
    row.push_back({bf(static_cast<float>(cosine)), bf(static_cast<float>(sine))});
  }
  return row;
}

}  // namespace step5
