// How an image is cut into tiles, and which ids stand for them in a prompt. Decoding and resampling
// the image are left to the port.
#pragma once

#include "ref_cpu/model/engine.hpp"

namespace step5::text {

/// Every image has an overview. A large or narrow one also has crops, row by row.
struct Tiling {
  Index window = 0;  ///< a crop's side in the stretched image, before it is resized to a tile
  Index columns = 0;
  Index rows = 0;

  bool operator==(const Tiling&) const = default;
};

constexpr Index longest_image_side = Index{1} << 20;

/// For an image of this many pixels. An InputError if scaling it down leaves no pixel.
Tiling tiling_of(Index width, Index height);

/// What takes the place of an image's one `<im_patch>`.
std::vector<Token> placeholder_ids(const Tiling& tiling);

/// Such as "an overview and 4 × 2 crops of 504 pixels: 836 tokens".
std::string describe(const Tiling& tiling);

}  // namespace step5::text
