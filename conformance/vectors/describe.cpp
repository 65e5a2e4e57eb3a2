// Says where an output fails, and how.
#include <fmt/format.h>

#include "conformance/replay/pattern.hpp"
#include "conformance/vectors/trial.hpp"

namespace step5::vectors {
namespace {

std::string choice_detail(Tap tap, const RowScore& row, const Tally& all) {
  const auto [contest, left_out, taken, margin] = row.worst;
  const bool of_regions = tap == Tap::regions;
  if (row.flaw == RowScore::Flaw::invalid_choice) {
    if (!std::isnan(taken))
      return fmt::format("expected {} past regions, found {}", left_out, taken);
    return fmt::format("an id is out of range or repeated{}",
                       of_regions ? ", or a list is too long" : "");
  }
  if (row.outside.empty()) {
    return fmt::format("{} close choices went the other way, where {:.1f} might", all.flips,
                       all.expected_flips);
  }
  return fmt::format("took {} {} over {}, whose score is {}", of_regions ? "region" : "expert",
                     taken, left_out,
                     margin == 0 ? "equal" : fmt::format("higher by {:.3g}", margin));
}

std::string rows_note(const Task& task, const Judgement& failure, const Positions& rows) {
  if (failure.failing.size() == failure.rows.size()) return "in every row";
  std::string note =
      fmt::format("in {} of {} rows: {}", rows.size(), failure.rows.size(), ranges_text(rows));
  if (rows == failure.failing) return note;
  return fmt::format("{} ({} {})", note, task.tap() == Tap::summaries ? "region" : "position",
                     ranges_text(failure.failing));
}

/// Empty unless the errors keep to some heads, groups or slots, or to a band of columns.
std::string columns_note(const Shape& row, const Judgement& failure) {
  std::set<Index> parts;
  std::set<Index> columns;
  std::size_t elements = 0;
  for (const Index position : failure.failing) {
    for (const Index column : failure.rows.at(position).outside) {
      parts.insert(column / row.back());
      columns.insert(column % row.back());
      ++elements;
    }
  }
  if (elements <= 8) return "";
  if (row.size() == 2 && std::ssize(parts) < row[0] && elements > 4 * parts.size()) {
    return fmt::format("only at {} of the second axis", ranges_text({parts.begin(), parts.end()}));
  }
  if (2 * (*columns.rbegin() - *columns.begin() + 1) > row.back()) return "";
  return fmt::format("only in column {} of {}", ranges_text({columns.begin(), columns.end()}),
                     row.back());
}

std::string values_note(Tap tap, const RowScore& first, const Tally& tally) {
  if (first.flaw == RowScore::Flaw::too_wide) {
    return fmt::format("the values are not {} numbers", name_of(type_of(tap)));
  }
  if (first.flaw == RowScore::Flaw::too_narrow) return "the values are BF16 numbers, not FP32 ones";
  if (const std::optional<double> factor = tally.constant_factor()) {
    return fmt::format("the values are {:.4g} times the expected ones", *factor);
  }
  return is_unrelated(tally) ? "the values are unrelated to the expected ones" : "";
}

}  // namespace

void describe_failure(const Task& task, const Judgement& failure, Result& result) {
  const Positions all = failure.positions();
  for (const Index position : failure.failing) {
    result.failing_rows.push_back(std::ranges::lower_bound(all, position) - all.begin());
  }
  const RowScore& first = failure.rows.at(failure.failing.front());
  const Tally tally = failure.total(failure.failing);
  const Index column = first.worst.column;
  result.element = {result.failing_rows.front()};
  result.expected = first.worst.expected;
  result.found = first.worst.found;
  result.bound = first.worst.bound;
  result.relative_error = tally.relative_error();
  if (all.size() > 1) result.pattern = {rows_note(task, failure, result.failing_rows)};

  if (!is_float(type_of(task.tap()))) {
    if (task.tap() == Tap::regions && column >= 0) result.element.push_back(column);
    result.detail = fmt::format("[{}]: {}", fmt::join(result.element, ", "),
                                choice_detail(task.tap(), first, failure.total()));
    return;
  }
  if (task.row.size() == 2) result.element.push_back(column / task.row.back());
  result.element.push_back(column % task.row.back());
  const bool is_finite = first.flaw != RowScore::Flaw::not_finite;
  result.detail = fmt::format(
      "[{}]: expected {:.7g}{}, found {:.7g}", fmt::join(result.element, ", "), result.expected,
      is_finite ? fmt::format(" ± {:.2g}", result.bound) : "", result.found);
  if (!is_finite) return;
  for (const std::string& note :
       {columns_note(task.row, failure), values_note(task.tap(), first, tally)}) {
    if (!note.empty()) result.pattern.push_back(note);
  }
}

}  // namespace step5::vectors
