// A kernel's output, brought into the reference's own form.
#include "conformance/vectors/trial.hpp"

namespace step5::vectors {
namespace {

/// Ascending, with the query's own region, padded with −1. A list that is too long ends in NaN.
void read_region_list(std::span<const std::int32_t> given, Index own, std::span<float> list) {
  std::vector<Index> ids(given.begin(), given.end());
  std::erase(ids, -1);
  if (std::ranges::count(ids, own) == 0) ids.push_back(own);
  std::ranges::sort(ids);
  const bool too_long = ids.size() > list.size();
  ids.resize(list.size(), -1);
  std::ranges::copy(ids, list.begin());
  if (too_long) list.back() = NAN;
}

bool has_axes_exchanged(Shape given, Shape wanted) {
  std::erase(given, 1);
  std::erase(wanted, 1);
  return given != wanted && std::ranges::is_permutation(given, wanted);
}

}  // namespace

Rows read_output(const Task& task, const Tensor& output, const std::string& origin) {
  require_sound(output, origin);
  const TensorSpec wanted{"", type_of(task.tap()), task.output_shape()};
  const Index elements = output.elements();
  const bool fits = task.tap() == Tap::regions ? elements > 0 && elements % wanted.rows() == 0
                                               : elements == wanted.elements();
  const bool transposed = has_axes_exchanged(output.shape, wanted.shape);
  if (!fits || transposed || is_float(output.type) != is_float(wanted.type)) {
    throw InputError("{} is {}{}, expected {} or the same in another {} type", origin,
                     describe(output), transposed ? ", which looks transposed" : "",
                     wanted.describe(), is_float(wanted.type) ? "float" : "integer");
  }

  Rows rows(task.positions(), wanted.elements() / wanted.shape[0]);
  if (is_float(output.type)) {
    decode_floats(output.type, output.bytes.data(), rows.values());
  } else if (task.tap() == Tap::router_ids) {
    std::ranges::copy(output.integers(), rows.values().begin());
  }

  const auto position_of = [&](Index line) { return rows.position(line / task.row[0]); };
  if (const auto* select = std::get_if<SelectRegions>(&task.steps.back().op)) {
    const std::vector<std::int32_t> ids = output.integers();
    for (Index line = 0; line < wanted.rows(); ++line) {
      read_region_list(part(std::span(ids), line, elements / wanted.rows()),
                       position_of(line) / select->indexer.region,
                       part(rows.values(), line, wanted.columns()));
    }
  } else if (const auto* score = std::get_if<RegionScores>(&task.steps.back().op)) {
    for (Index line = 0; line < wanted.rows(); ++line) {  // only candidates' scores count
      const auto scores = part(rows.values(), line, wanted.columns());
      std::ranges::fill(scores.subspan(position_of(line) / score->indexer.region), 0.0F);
    }
  }
  return rows;
}

}  // namespace step5::vectors
