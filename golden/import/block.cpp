#include "golden/import/block.hpp"

#include <algorithm>
#include <cmath>

#include "ref_cpu/formats/numbers.hpp"

namespace step5::dumps {
namespace {

void copy_run(const Block& from, Index first, Index count, Block& to) {
  const auto start = from.bytes.begin() + first * size_of(from.type);
  to.bytes.insert(to.bytes.end(), start, start + count * size_of(from.type));
}

float nearest_f16(float x) {
  if (!std::isnormal(x)) return std::isfinite(x) ? 0 : x;
  const float step = std::ldexp(1.0F, std::max(std::ilogb(x), -14) - 10);
  const float nearest = std::nearbyint(x / step) * step;
  return std::abs(nearest) > 65504 ? std::copysign(infinity(), x) : nearest;
}

}  // namespace

std::vector<float> Block::floats() const {
  std::vector<float> values(rows * lines * columns);
  decode_floats(type, bytes.data(), values);
  return values;
}

Block columns_of(const Block& block, Index repeats, Index first, Index count) {
  Block result{block.type, block.rows, block.lines, repeats * count};
  for (Index run = 0; run < block.rows * block.lines * repeats; ++run) {
    copy_run(block, run * (block.columns / repeats) + first, count, result);
  }
  return result;
}

Block side_by_side(const std::vector<Block>& blocks) {
  const Block& first = blocks.front();
  Block result{first.type, first.rows, first.lines, first.columns * std::ssize(blocks)};
  for (Index line = 0; line < first.rows * first.lines; ++line) {
    for (const Block& block : blocks) copy_run(block, line * block.columns, block.columns, result);
  }
  return result;
}

Block stacked(const std::vector<Block>& blocks) {
  Block result{blocks.front().type, 0, blocks.front().lines};
  for (const Block& block : blocks) result.columns = std::max(result.columns, block.columns);
  const auto filler = static_cast<std::byte>(is_float(result.type) ? 0 : 0xFF);
  for (const Block& block : blocks) {
    result.rows += block.rows;
    for (Index line = 0; line < block.rows * block.lines; ++line) {
      copy_run(block, line * block.columns, block.columns, result);
      result.bytes.insert(result.bytes.end(),
                          (result.columns - block.columns) * size_of(result.type), filler);
    }
  }
  return result;
}

Block sum_of(const std::vector<Block>& blocks, DType rounding) {
  std::vector<float> sums = blocks.front().floats();
  for (const Block& block : std::span(blocks).subspan(1)) {
    std::ranges::transform(sums, block.floats(), sums.begin(), std::plus());
  }
  for (float& sum : sums) {
    if (rounding != DType::f32) sum = rounding == DType::f16 ? nearest_f16(sum) : bf(sum);
  }
  const auto bytes = std::as_bytes(std::span(sums));
  const Block& first = blocks.front();
  return {DType::f32, first.rows, first.lines, first.columns, {bytes.begin(), bytes.end()}};
}

}  // namespace step5::dumps
