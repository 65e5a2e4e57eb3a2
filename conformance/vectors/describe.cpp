// Says where an output fails, and how.
#include <fmt/format.h>

#include "conformance/report/pattern.hpp"
#include "conformance/vectors/trial.hpp"

namespace step5::vectors {
namespace {

std::string rows_note(const Task& task, const Judgement& failure, const Positions& rows) {
  if (failure.failing.size() == failure.rows.size()) return "in every row";
  std::string note =
      fmt::format("in {} of {} rows: {}", rows.size(), failure.rows.size(), ranges_text(rows));
  if (rows == failure.failing) return note;
  return fmt::format("{} ({} {})", note, task.tap() == Tap::summaries ? "region" : "position",
                     ranges_text(failure.failing));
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
  std::ranges::copy(column_notes(task.row, failure, follows_slots(task.tap()) ? "slot" : "head"),
                    std::back_inserter(result.pattern));
  if (const std::string note = values_note(type_of(task.tap()), failure); !note.empty())
    result.pattern.push_back(note);
}

}  // namespace step5::vectors
