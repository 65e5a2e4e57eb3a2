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
  command.add("--json", json, "Write every finding as JSON; - for standard output").value("FILE");
  command.add("--junit", junit, "Write JUnit XML, a test case for each tap").value("FILE");
  command.add("--html", html, "Write a self-contained page").value("FILE");
  command.flag("-v,--verbose", verbose, "Print every finding, and a line for each tap");
}

ReportOutputs::ReportOutputs(const ReportOptions& options, const std::vector<std::string>& inputs)
    : options_(options), required_(required_verdict(options.require)) {
  for (const auto& [path, render] : {std::pair<std::string, Render>(options.json, json_report),
                                     {options.junit, junit_report},
                                     {options.html, html_report}}) {
    if (path.empty() || path == "-") continue;
    for (const std::string& input : inputs) refuse_to_overwrite(path, input);
    outputs_.emplace_back(path, render);
  }
}

ExitStatus ReportOutputs::deliver(const Report& report) {
  for (Output& output : outputs_) output.file.commit(output.render(report, required_));
  for (const std::string& warning : report.warnings) warn(warning);
  fmt::print("{}", options_.json == "-" ? json_report(report, required_)
                                        : terminal_report(report, required_, options_.verbose));
  std::fflush(stdout);
  return report.verdict <= required_ ? exit_passed : exit_failed;
}

}  // namespace step5
