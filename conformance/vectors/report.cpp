#include <fmt/format.h>

#include <array>
#include <ostream>

#include "conformance/faults/catalogue.hpp"
#include "conformance/vectors/vectors.hpp"
#include "ref_cpu/base/json.hpp"

namespace step5::vectors {
namespace {

constexpr int op_report_version = 1;
constexpr Index failures_shown = 3;

std::string_view status_name(Result::Status status) {
  constexpr std::array<std::string_view, 3> names{"judged", "missing", "unreadable"};
  return names.at(static_cast<int>(status));
}

/// The verdict, or why there is none.
std::string_view outcome_of(const Result& result) {
  return result.status == Result::Status::judged ? name_of(result.verdict)
                                                 : status_name(result.status);
}

std::string op_of(const Result& result) { return result.id.substr(0, result.id.find('/')); }

/// The worst first, and of those the ones that have an output.
std::vector<const Result*> by_severity(const std::vector<Result>& results) {
  std::vector<const Result*> sorted(results.size());
  std::ranges::transform(results, sorted.begin(), [](const Result& result) { return &result; });
  std::ranges::stable_sort(sorted, std::greater(), [](const Result* result) {
    return std::tuple(result->verdict, result->status == Result::Status::judged,
                      !result->causes.empty());
  });
  return sorted;
}

/// A line for each op, such as "swiglu  2 exact, 1 conformant".
std::string ops_table(const std::vector<Result>& results) {
  std::string text;
  std::vector<std::string> ops = op_names();
  std::ranges::copy(optional_op_names(), std::back_inserter(ops));
  for (const std::string& op : ops) {
    std::vector<std::string> counts;
    for (const std::string_view outcome :
         {"exact", "conformant", "approximate", "wrong", "missing", "unreadable"}) {
      const auto count = std::ranges::count_if(results, [&](const Result& result) {
        return op_of(result) == op && outcome_of(result) == outcome;
      });
      if (count > 0) counts.push_back(fmt::format("{} {}", count, outcome));
    }
    if (!counts.empty()) text += fmt::format("  {:<18} {}\n", op, fmt::join(counts, ", "));
  }
  return text;
}

OrderedJson result_json(const Result& result) {
  const Fault* cause = result.causes.empty() ? nullptr : cause_named(result.causes.front());
  OrderedJson json{{"case", result.id},
                   {"op", op_of(result)},
                   {"status", status_name(result.status)},
                   {"verdict", name_of(result.verdict)},
                   {"cause", cause != nullptr ? OrderedJson(cause->id) : nullptr},
                   {"detail", result.detail}};
  if (result.status == Result::Status::judged) json["relative_error"] = result.relative_error;
  if (!result.freedom.empty()) json["freedom"] = result.freedom;
  if (result.failing_rows.empty()) return json;
  json.update({{"causes", result.causes},
               {"fix", cause != nullptr ? OrderedJson(cause->fix) : nullptr},
               {"purpose", result.purpose},
               {"element", result.element},
               {"expected", result.expected},
               {"found", result.found},
               {"bound", result.bound},
               {"pattern", result.pattern},
               {"rows", result.failing_rows}});
  return json;
}

}  // namespace

std::string Result::text() const {
  std::string text = fmt::format("{}: {}\n", id, outcome_of(*this));
  const auto add = [&](std::string_view label, std::string_view line) {
    if (!line.empty()) text += fmt::format("  {:<9}{}\n", label, line);
  };
  add("freedom", freedom);
  if (passes()) return text;
  if (status != Status::judged) {
    add("output", detail);
    return text;
  }
  add("case", printable(purpose));
  add("value", detail);
  for (const std::string& note : pattern) add(&note == &pattern.front() ? "pattern" : "", note);
  const Fault* cause = causes.empty() ? nullptr : cause_named(causes.front());
  if (cause == nullptr) {
    add("cause", "unknown: no catalogued fault gives these values");
  } else {
    add("cause", fmt::format("{}: the kernel {}", fmt::join(causes, " or "), cause->what));
    add("fix", cause->fix);
  }
  return text;
}

std::ostream& operator<<(std::ostream& stream, const Result& result) {
  return stream << result.text();
}

Verdict verdict_of(const std::vector<Result>& results) {
  return results.empty() ? Verdict::wrong : by_severity(results).front()->verdict;
}

std::string terminal_report(const std::vector<Result>& results, Verdict required, bool verbose) {
  const Verdict verdict = verdict_of(results);
  const Index failures = std::ranges::count_if(
      results, [&](const Result& result) { return !result.passes(required); });
  std::string text =
      fmt::format("{}: {} ({} required); {} of {} cases pass\n\n{}",
                  verdict <= required ? "PASS" : "FAIL", name_of(verdict), name_of(required),
                  std::ssize(results) - failures, results.size(), ops_table(results));
  std::set<std::string> freedoms;
  for (const Result& result : results) {
    if (!result.freedom.empty() && freedoms.insert(result.freedom).second)
      text += fmt::format("  In {}, {}, which is conformant.\n", op_of(result), result.freedom);
  }
  Index findings = 0;
  for (const Result* result : by_severity(results)) {
    const bool is_finding = !result->passes() || !result->passes(required);
    if (is_finding && (++findings <= failures_shown || verbose)) text += "\n" + result->text();
  }
  if (verbose) {
    text += "\n";
    for (const Result& result : results)
      text += fmt::format("{:<52}{}\n", result.id, outcome_of(result));
  } else if (findings > failures_shown) {
    text += fmt::format("\n{} more: see --verbose or --json.\n", findings - failures_shown);
  }
  return text;
}

std::string json_report(const std::vector<Result>& results, Verdict required) {
  const Verdict verdict = verdict_of(results);
  OrderedJson cases = OrderedJson::array();
  for (const Result& result : results) cases.push_back(result_json(result));
  const bool has_finding = !results.empty() && verdict > Verdict::conformant;
  return to_text({{"format", "step5-check-op"},
                  {"version", op_report_version},
                  {"verdict", name_of(verdict)},
                  {"first", has_finding ? result_json(*by_severity(results).front()) : nullptr},
                  {"passed", verdict <= required},
                  {"required", name_of(required)},
                  {"cases", cases}});
}

}  // namespace step5::vectors
