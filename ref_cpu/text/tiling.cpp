#include "ref_cpu/text/tiling.hpp"

#include "ref_cpu/base/error.hpp"

namespace step5::text {
namespace {

// Step-5 ships no processor. These are Step-3.7's, which every port uses.
constexpr Index overview_pixels = 728;
constexpr Index crop_pixels = 504;
constexpr Index largest_side = 3024;
constexpr Index thinnest_side = 32;
constexpr Index overview_rows = 169;
constexpr Index crop_rows = 81;

constexpr Token image_start = 128000;
constexpr Token image_row = 128001;
constexpr Token image_end = 128002;
constexpr Token crop_start = 128003;
constexpr Token crop_newline = 128004;
constexpr Token crop_end = 128005;

double ratio(Index a, Index b) { return static_cast<double>(a) / static_cast<double>(b); }

/// The ports compare in FP64, where a remainder of exactly 0.2 falls to either side.
Index windows_along(Index side, Index window) {
  const Index whole = side / window;
  return std::max<Index>(whole + (ratio(side, window) - static_cast<double>(whole) > 0.2 ? 1 : 0),
                         1);
}

}  // namespace

Tiling tiling_of(Index width, Index height) {
  Index longer = std::max(width, height);
  Index shorter = std::min(width, height);
  if (shorter < thinnest_side && longer > 4 * shorter) shorter = longer;
  if (longer > largest_side) {
    const double scale = ratio(largest_side, longer);
    longer = static_cast<Index>(static_cast<double>(longer) * scale);
    shorter = static_cast<Index>(static_cast<double>(shorter) * scale);
  }
  if (shorter < 1) {
    throw InputError(
        "an image of {} × {} is less than a pixel thick at {} pixels, expected a wider one", width,
        height, largest_side);
  }

  const bool is_small = longer <= overview_pixels;
  if (is_small && 2 * longer <= 3 * shorter) return {};
  const Index window = is_small               ? shorter
                       : longer > 4 * shorter ? std::min(shorter, crop_pixels)
                                              : crop_pixels;
  const Index along = windows_along(longer, window);
  const Index across = windows_along(shorter, window);
  return width >= height ? Tiling{window, along, across} : Tiling{window, across, along};
}

std::vector<Token> placeholder_ids(const Tiling& tiling) {
  std::vector<Token> ids;
  const auto add_tile = [&](Token start, Index rows, Token end) {
    ids.push_back(start);
    ids.insert(ids.end(), rows, image_row);
    ids.push_back(end);
  };
  for (Index row = 0; row < tiling.rows; ++row) {
    if (row > 0) ids.push_back(crop_newline);
    for (Index column = 0; column < tiling.columns; ++column)
      add_tile(crop_start, crop_rows, crop_end);
  }
  add_tile(image_start, overview_rows, image_end);
  return ids;
}

std::string describe(const Tiling& tiling) {
  const std::string crops =
      tiling.rows == 0
          ? "no crops"
          : fmt::format("{} × {} crops of {} pixels", tiling.columns, tiling.rows, tiling.window);
  return fmt::format("an overview and {}: {} tokens", crops, placeholder_ids(tiling).size());
}

}  // namespace step5::text
