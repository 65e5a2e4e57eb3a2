// The reports of check-weights.
#include <fmt/core.h>

#include "conformance/report/json_values.hpp"
#include "conformance/weights/conversion.hpp"

namespace step5 {

bool Conversion::passed() const {
  return std::ranges::none_of(errors, &WeightError::is_implausible);
}

std::string json_report(const Conversion& conversion) {
  OrderedJson errors = OrderedJson::array();
  for (const WeightError& error : conversion.errors) errors.push_back(weight_error_json(error));
  const auto first = std::ranges::find_if(conversion.errors, &WeightError::is_implausible);
  return to_text({{"format", "step5-check-weights"},
                  {"version", 1},
                  {"verdict", name_of(conversion.passed() ? Verdict::conformant : Verdict::wrong)},
                  {"passed", conversion.passed()},
                  {"first", conversion.passed() ? nullptr : weight_error_json(*first)},
                  {"missing", conversion.missing},
                  {"errors", errors}});
}

std::string terminal_report(const Conversion& conversion, bool verbose) {
  const std::vector<WeightError>& errors = conversion.errors;
  const WeightError furthest = std::ranges::max(errors, {}, &WeightError::relative_error);
  std::string text =
      conversion.passed()
          ? fmt::format("PASS: {} tensors differ from the model's by at most {:.1e} ({})\n",
                        errors.size(), furthest.relative_error, furthest.tensor)
          : fmt::format(
                "FAIL: {} of {} tensors differ from the model's by more than quantising explains\n",
                std::ranges::count_if(errors, &WeightError::is_implausible), errors.size());
  if (!conversion.missing.empty()) {
    text += fmt::format("  skipped  {} tensors or experts that were not given, first {}\n",
                        conversion.missing.size(), conversion.missing.front());
  }
  std::set<const Fault*> shown;
  for (const WeightError& error : errors) {
    if (!error.is_implausible || (!shown.insert(error.cause).second && !verbose)) continue;
    text += fmt::format("\n{} {}\n", error.tensor, error.detail);
    text += error.cause == nullptr
                ? "  cause    unknown\n"
                : fmt::format("  cause    {}: the port {}\n  fix      {}\n", error.cause->id,
                              error.cause->what, error.cause->fix);
    const Index alike = std::ranges::count_if(errors, [&](const WeightError& other) {
      return other.is_implausible && other.cause == error.cause;
    });
    if (!verbose && alike > 1) text += fmt::format("  also     in {} more tensors\n", alike - 1);
  }
  return text;
}

}  // namespace step5
