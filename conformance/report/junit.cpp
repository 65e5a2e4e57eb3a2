#include "conformance/report/junit.hpp"

#include <fmt/core.h>

#include <pugixml.hpp>
#include <sstream>

#include "conformance/report/markup.hpp"
#include "conformance/report/report.hpp"

namespace step5 {
namespace {

void set_attribute(pugi::xml_node node, const char* name, std::string_view text) {
  if (!text.empty()) node.append_attribute(name) = fit_for_markup(text).c_str();
}

pugi::xml_node add_element(pugi::xml_node parent, const std::string& name, std::string_view text) {
  pugi::xml_node child = parent.append_child(name.c_str());
  if (!text.empty()) child.text() = fit_for_markup(text).c_str();
  return child;
}

void add_case(pugi::xml_node suite, const JunitCase& test) {
  const pugi::xml_node node = suite.append_child("testcase");
  set_attribute(node, "classname", test.class_name);
  set_attribute(node, "name", test.name);
  if (test.seconds) set_attribute(node, "time", fmt::format("{:.3f}", *test.seconds));
  if (test.outcome.empty()) return;
  const pugi::xml_node outcome = add_element(node, test.outcome, test.details);
  set_attribute(outcome, "type", test.type);
  set_attribute(outcome, "message", test.message);
  if (!test.output.empty()) add_element(node, "system-out", test.output);
}

}  // namespace

std::string junit_xml(const std::string& name, const std::vector<JunitSuite>& suites) {
  pugi::xml_document document;
  pugi::xml_node root = document.append_child("testsuites");
  set_attribute(root, "name", name);
  for (const JunitSuite& suite : suites) {
    pugi::xml_node node = root.append_child("testsuite");
    const auto count = [&](std::string_view outcome) {
      return std::ranges::count(suite.cases, outcome, &JunitCase::outcome);
    };
    set_attribute(node, "name", suite.name);
    node.append_attribute("tests") = suite.cases.size();
    node.append_attribute("failures") = count("failure");
    node.append_attribute("errors") = count("error");
    node.append_attribute("skipped") = count("skipped");
    for (const JunitCase& test : suite.cases) add_case(node, test);
    add_element(node, "system-out", suite.output);
    add_element(node, "system-err", suite.errors);
  }
  std::ostringstream text;
  document.save(text, " ");
  return text.str();
}

// One test case for each tap.
std::string junit_report(const Report& report, Verdict required) {
  JunitSuite suite{.name = report.trace, .output = terminal_report(report, required, false)};
  for (const TapResult& tap : report.taps) {
    JunitCase& test = suite.cases.emplace_back(JunitCase{"step5.check", tap.tap});
    if (tap.verdict <= required) continue;
    test.outcome = "failure";
    test.type = name_of(tap.verdict);
    test.details = result_text(report, tap);
    test.message = test.details.substr(0, test.details.find('\n'));
  }
  if (report.required_coverage > 0 && report.blind_spots) {
    JunitCase& test = suite.cases.emplace_back(JunitCase{"step5.check", "coverage"});
    if (!has_required_coverage(report)) {
      test.outcome = "failure";
      test.message = thin_coverage_text(report);
    }
  }
  for (const SkippedTap& tap : report.skipped) {
    suite.cases.push_back({"step5.check", fmt::format("{} ({} rows)", tap.tap, tap.rows), "skipped",
                           "", "lacks " + tap.lacks});
  }
  for (const std::string& warning : report.warnings) suite.errors += warning + "\n";
  return junit_xml("", {suite});
}

}  // namespace step5
