// The report options that `check` and `merge` share.
#pragma once

#include "conformance/report/report.hpp"
#include "tools/cli/command.hpp"

namespace step5 {

/// The worst verdict that passes, from the value of --require.
Verdict required_verdict(const std::string& name);

struct ReportOptions {
  std::string require = "conformant";
  std::optional<Index> coverage;
  std::string json;
  std::string junit;
  std::string html;
  bool verbose = false;

  void add_to(Command& command);
};

/// Opens the files before the work starts, so that a bad path costs no run.
class ReportOutputs {
 public:
  ReportOutputs(const ReportOptions& options, const std::vector<std::string>& inputs);

  /// Writes every format that was asked for, and says whether the verdict passes.
  ExitStatus deliver(Report report);

 private:
  Verdict required_;
  Index coverage_;
  bool verbose_;
  ResultFile json_;
  ResultFile junit_;
  ResultFile html_;
};

}  // namespace step5
