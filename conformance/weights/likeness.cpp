#include "conformance/weights/likeness.hpp"

#include <fmt/core.h>

#include "conformance/oracle/uncertain.hpp"
#include "ref_cpu/formats/numbers.hpp"

namespace step5 {
namespace {

using oracle::square;

/// The best 2-bit code of normal values is off by 34%, and unrelated values by 141%.
constexpr double most_quantising_error = 0.6;
/// A short row's error scatters by 1 / √(2 · its elements) of that.
constexpr double weight_deviations = 7;

/// A quantiser's factor departs from 1 for these reasons alone: it shrinks by up to its squared
/// error, its scales are rounded, and its errors happen to lie along the values. Codes that are
/// quantised again under a nearby scale all round back to themselves, which is up to half a step.
double most_departure(const WeightSums& block, bool was_quantised) {
  const double scatter = std::max(square(block.relative_error()) - square(block.factor() - 1), 0.0);
  const double elements = square(block.squared_expected) / block.fourth_powers;
  return 2 * scatter + (was_quantised ? 0x1p-4 : 0x1p-7) +
         weight_deviations * std::sqrt(scatter / elements);
}

}  // namespace

void WeightSums::add(std::span<const float> found, std::span<const float> expected) {
  for (std::size_t i = 0; i < found.size(); ++i) {
    const double x = expected[i];
    squared_error += square(found[i] - x);
    squared_expected += x * x;
    found_times_expected += found[i] * x;
    fourth_powers += square(x * x);
  }
}

WeightSums& WeightSums::operator+=(const WeightSums& other) {
  squared_error += other.squared_error;
  squared_expected += other.squared_expected;
  found_times_expected += other.found_times_expected;
  fourth_powers += other.fourth_powers;
  return *this;
}

double WeightSums::relative_error() const {
  return squared_error == 0 ? 0 : std::sqrt(squared_error / squared_expected);
}

std::string beyond_quantising(const Rows& found, const Rows& expected, bool was_quantised) {
  const Index width = found.width();
  const Index across = ceil_div(width, fp8_block);
  std::vector<WeightSums> rows(found.size());
  std::vector<WeightSums> blocks(ceil_div(found.size(), fp8_block) * across);
  WeightSums all;
  for (Index row = 0; row < found.size(); ++row) {
    for (Index first = 0; first < width; first += fp8_block) {
      WeightSums piece;
      const Index count = std::min(fp8_block, width - first);
      piece.add(found[row].subspan(first, count), expected[row].subspan(first, count));
      rows[row] += piece;
      blocks[row / fp8_block * across + first / fp8_block] += piece;
    }
    all += rows[row];
  }
  if (!(all.relative_error() <= most_quantising_error)) {
    return fmt::format("is off by {:.3g}%", 100 * all.relative_error());
  }

  // A scale that is shared with larger values can round a small row or block to nothing.
  const double usual_row = all.squared_expected / static_cast<double>(rows.size());
  const double most = most_quantising_error + all.relative_error() * weight_deviations /
                                                  std::sqrt(2.0 * static_cast<double>(width));
  for (Index row = 0; row < found.size(); ++row) {
    if (rows[row].squared_error <= square(most) * std::max(rows[row].squared_expected, usual_row))
      continue;
    return fmt::format("is off by {:.3g}% in row {}", 100 * rows[row].relative_error(),
                       found.position(row));
  }
  for (Index i = 0; i < std::ssize(blocks); ++i) {
    const WeightSums& block = blocks[i];
    if (block.squared_expected == 0 ||
        std::abs(block.factor() - 1) <= most_departure(block, was_quantised))
      continue;
    // Values far below the matrix's may have been lost, but not kept and scaled.
    const bool is_small =
        16 * block.squared_expected * static_cast<double>(blocks.size()) < all.squared_expected;
    if (is_small && block.factor() < 1) continue;
    return fmt::format("is {:.3g} times the model's in the block at row {}, column {}",
                       block.factor(), found.position(i / across * fp8_block),
                       i % across * fp8_block);
  }
  return "";
}

std::string beyond_copying(const Rows& found, const Rows& expected) {
  for (Index i = 0; i < std::ssize(found.values()); ++i) {
    const float x = expected.values()[i];
    // Adding 1 in F32 and taking it off again, or keeping a BF16 number in F16, loses this much.
    if (std::abs(found.values()[i] - x) <= 0x1p-23F * (1 + std::abs(x))) continue;
    return fmt::format("has {:.7g} in place of {:.7g} at element {}", found.values()[i], x,
                       found.position(0) * found.width() + i);
  }
  return "";
}

}  // namespace step5
