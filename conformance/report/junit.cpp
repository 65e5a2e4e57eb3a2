#include <fmt/core.h>

#include "conformance/report/markup.hpp"
#include "conformance/report/report.hpp"

namespace step5 {

// One test case for each tap.
std::string junit_report(const Report& report, Verdict required) {
  std::string cases;
  Index failures = 0;
  for (const TapResult& tap : report.taps) {
    const auto finding = std::ranges::find(report.findings, tap.id, &Finding::id);
    const std::string text = escaped(finding != report.findings.end()
                                         ? finding_text(*finding)
                                         : fmt::format("{} at {}", name_of(tap.verdict), tap.tap));
    cases += fmt::format(R"(  <testcase classname="step5.check" name="{}")", escaped(tap.tap));
    if (tap.verdict <= required) {
      cases += "/>\n";
      continue;
    }
    ++failures;
    cases += fmt::format(">\n   <failure type=\"{}\" message=\"{}\">{}</failure>\n  </testcase>\n",
                         name_of(tap.verdict), text.substr(0, text.find('\n')), text);
  }

  for (const SkippedTap& tap : report.skipped) {
    cases += fmt::format(
        "  <testcase classname=\"step5.check\" name=\"{} ({} rows)\"><skipped message=\"lacks "
        "{}\"/></testcase>\n",
        escaped(tap.tap), tap.rows, escaped(tap.lacks));
  }

  std::string warnings;
  for (const std::string& warning : report.warnings) warnings += warning + "\n";
  return fmt::format(R"(<?xml version="1.0" encoding="UTF-8"?>
<testsuites>
 <testsuite name="{}" tests="{}" failures="{}" errors="0" skipped="{}">
{}  <system-out>{}</system-out>
  <system-err>{}</system-err>
 </testsuite>
</testsuites>
)",
                     escaped(report.trace), report.taps.size() + report.skipped.size(), failures,
                     report.skipped.size(), cases,
                     escaped(terminal_report(report, required, false)), escaped(warnings));
}

}  // namespace step5
