#include "conformance/report/merge.hpp"

#include "tools/cli/reports.hpp"
#include "tools/commands/commands.hpp"

namespace step5::commands {

Action merge(Command& command) {
  struct Arguments {
    std::vector<std::string> parts;
    ReportOptions report;
  };
  const auto o = std::make_shared<Arguments>();
  command.describe("Join the reports of check --shard into one",
                   "step5 merge part-*.json --html report.html");
  command.add_words("parts", o->parts, "Every shard's JSON report").value("FILE").required();
  o->report.add_to(command);
  return [o] {
    ReportOutputs outputs(o->report, o->parts);
    return outputs.deliver(merge_reports({o->parts.begin(), o->parts.end()}));
  };
}

}  // namespace step5::commands
