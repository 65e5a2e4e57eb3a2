#include "golden/trace_layout.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "ref_cpu/base/error.hpp"

namespace step5 {
namespace {

Index product(const Shape& shape) { return TensorSpec{"", DType::f32, shape}.elements(); }

Shape without_ones(Shape shape) {
  std::erase(shape, 1);
  return shape;
}

/// The shapes that a row may have, likeliest first. Some taps take a width from the last axis.
std::vector<Shape> possible_rows(const TraceTensor& stored, const Config& config, Index tokens) {
  const Tap tap = stored.id->tap;
  const Index last = stored.tensor->spec.columns();
  const Index groups = config.heads.groups;
  if (tap == Tap::region_scores || stored.plain_region_ids) {
    if (last % groups == 0) return {{groups, last}, {groups, last / groups}};
    return {{groups, last}};
  }
  const bool padded =
      tap == Tap::logits && last > config.vocabulary && last < 2 * config.vocabulary;
  return {padded ? Shape{last} : row_shape(config, tap, tokens)};
}

/// Whether the stored axes are those of [rows, row…] or [rows, width] in another order.
bool is_transposed(const Shape& stored, Index rows, Shape row) {
  const Shape axes = without_ones(stored);
  const Shape flat = without_ones({rows, product(row)});
  row.insert(row.begin(), rows);
  const Shape split = without_ones(row);
  return axes != flat && axes != split &&
         (std::ranges::is_permutation(axes, flat) || std::ranges::is_permutation(axes, split));
}

/// Flattening or splitting axes leaves every boundary a divisor or a multiple of the row's size.
bool keeps_rows_whole(const Shape& stored, Index width) {
  Index inner = 1;
  for (std::size_t axis = stored.size(); axis > 0; --axis) {
    inner *= stored[axis - 1];
    if (inner % width != 0 && width % inner != 0) return false;
  }
  return true;
}

std::optional<std::vector<Index>> positions_of(const TraceTensor& stored, Index rows,
                                               const Config& config, Index tokens) {
  const Index total = row_count(config, *stored.id, tokens);
  // An engine runs a stage for every token, and its last rows then take drafts.
  const bool is_lone_row =
      rows == 1 && stored.file->find(stored.tensor->spec.name + ".positions") == nullptr;
  if (stored.id->mtp() && rows != total && !is_lone_row) return stored.positions(rows, tokens);
  if (stored.id->mtp() && total == 0) return Positions{0};
  auto positions = stored.id->tap == Tap::summaries  // a last, incomplete one may be there
                       ? stored.positions(rows, ceil_div(tokens, config.indexer.region))
                       : std::nullopt;
  return positions ? positions : stored.positions(rows, total);
}

}  // namespace

TapLayout layout_of(const TraceTensor& stored, const Config& config, Index tokens) {
  const TensorSpec& spec = stored.tensor->spec;
  std::optional<Index> unplaced_rows;
  for (const Shape& row : possible_rows(stored, config, tokens)) {
    const Index width = product(row);
    if (spec.elements() % width != 0) continue;
    const Index rows = spec.elements() / width;
    const auto positions = positions_of(stored, rows, config, tokens);
    if (positions && is_transposed(spec.shape, rows, row)) {
      throw InputError("{} is {}, which looks transposed; expected [{}, {}]", stored.origin(),
                       spec.describe(), rows, fmt::join(row, ", "));
    }
    if (!keeps_rows_whole(spec.shape, width)) continue;
    if (positions) return {width, *positions};
    if (!unplaced_rows) unplaced_rows = rows;
  }

  const Shape expected = row_shape(config, stored.id->tap, tokens);
  if (!unplaced_rows) {
    throw InputError("{} is {}, expected rows of [{}]; is the trace from another model?",
                     stored.origin(), spec.describe(), fmt::join(expected, ", "));
  }
  throw InputError(
      "{} is {}, which makes {} rows of [{}]; expected {} rows, or a matching {}.positions (or is "
      "the trace from another model?)",
      stored.origin(), spec.describe(), *unplaced_rows, fmt::join(expected, ", "),
      row_count(config, *stored.id, tokens), printable(spec.name));
}

}  // namespace step5
