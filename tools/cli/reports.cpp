#include "tools/cli/reports.hpp"

#include "ref_cpu/base/error.hpp"

namespace step5 {

Verdict required_verdict(const std::string& name) {
  for (const Verdict verdict : {Verdict::exact, Verdict::conformant, Verdict::approximate}) {
    if (name_of(verdict) == name) return verdict;
  }
  throw InputError("--require is \"{}\", expected exact, conformant or approximate", name);
}

void ReportOptions::add_to(Command& command) {
  command.add("--require", require, "exact, conformant (default) or approximate").value("VERDICT");
  command.add("--require-coverage", coverage, 0, 100,
              "Fail unless this percentage of the wrong functions is ruled out");
  command.add("--json", json, "Write every finding as JSON; - for standard output").value("FILE");
  command.add("--junit", junit, "Write JUnit XML, a test case for each tap").value("FILE");
  command.add("--html", html, "Write a self-contained page").value("FILE");
  command.flag("-v,--verbose", verbose, "Print every finding, and a line for each tap");
}

ReportOutputs::ReportOutputs(const ReportOptions& options, const std::vector<std::string>& inputs)
    : required_(required_verdict(options.require)),
      coverage_(options.coverage.value_or(0)),
      verbose_(options.verbose),
      json_(options.json, inputs),
      junit_(options.junit, inputs),
      html_(options.html, inputs) {
  require_one_standard_output({options.json, options.junit, options.html});
}

ExitStatus ReportOutputs::deliver(Report report) {
  report.required_coverage = coverage_;
  if (junit_.is_wanted()) junit_.write(junit_report(report, required_));
  if (html_.is_wanted()) html_.write(html_report(report, required_));
  for (const std::string& warning : report.warnings) warn(warning);
  if (json_.is_wanted()) json_.write(json_report(report, required_));
  if (!json_.is_standard_output() && !junit_.is_standard_output() && !html_.is_standard_output()) {
    write_out(terminal_report(report, required_, verbose_));
  }
  return passes(report, required_) ? exit_passed : exit_failed;
}

}  // namespace step5
