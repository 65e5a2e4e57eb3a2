#include "ref_cpu/model/inputs.hpp"

namespace step5 {

Rows with_images(Rows ids, const Rows& images) {
  const Positions replaced = shared(ids.positions(), images.positions());
  if (replaced.empty()) return ids;
  Rows rows(ids.positions(), image_row_offset + images.width());
  for (Index row = 0; row < rows.size(); ++row) rows[row][0] = ids[row][0];
  for (const Index position : replaced) {
    rows.at(position)[1] = 1;
    std::ranges::copy(images.at(position), &rows.at(position)[image_row_offset]);
  }
  return rows;
}

Rows inputs_at(const Positions& positions, std::span<const std::int32_t> tokens,
               const Rows& images) {
  Rows ids(positions, 1);
  for (Index row = 0; row < ids.size(); ++row)
    ids[row][0] = static_cast<float>(tokens[std::min(positions[row], std::ssize(tokens) - 1)]);
  return with_images(std::move(ids), images);
}

}  // namespace step5
