#include <memory>

#include "conformance/text/judge.hpp"
#include "tools/cli/text_io.hpp"
#include "tools/commands/commands.hpp"

namespace step5::commands {

Action text_cases(Command& command) {
  const auto suite = std::make_shared<std::string>();
  command.describe("Print the cases of a text suite, for a port to answer",
                   "step5 text-cases parse | my-port | step5 check-text parse");
  command.add("suite", *suite, "tokenize, frame or parse").value("SUITE").required();
  return [suite] {
    write_out(text::bundled_cases(text::suite_named(*suite)));
    return exit_passed;
  };
}

}  // namespace step5::commands
