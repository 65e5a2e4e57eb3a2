// The input of Embed. A row is a token's id alone, or where the sequence has images the id, then 1
// or 0 for whether an image row takes the token's place, and then that image row.
#pragma once

#include "ref_cpu/model/rows.hpp"

namespace step5 {

constexpr Index image_row_offset = 2;

/// `ids` has one column. `images` has rows at any positions, or none.
Rows with_images(Rows ids, const Rows& images);

/// The same for a sequence's tokens at some positions. A fault may look past the last token, and
/// then sees that one.
Rows inputs_at(const Positions& positions, std::span<const std::int32_t> tokens,
               const Rows& images);

/// Empty for a token that stays.
template <class Element>
std::span<const Element> image_row_in(std::span<const Element> input) {
  const bool is_replaced = input.size() > 1 && static_cast<Index>(input[1]) != 0;
  return is_replaced ? input.subspan(image_row_offset) : input.first(0);
}

}  // namespace step5
