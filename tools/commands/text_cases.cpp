#include <memory>

#include "conformance/text/judge.hpp"
#include "tools/cli/text_io.hpp"
#include "tools/commands/commands.hpp"

namespace step5::commands {

Action text_cases(Command& command) {
  const auto suite = std::make_shared<std::string>();
  const auto tokenizer = std::make_shared<std::string>();
  command.describe("Print the cases of a text suite, for a port to answer",
                   "step5 text-cases parse | my-port | step5 check-text parse");
  command.add("suite", *suite, "tokenize, frame, parse, detokenize or tile")
      .value("SUITE")
      .required();
  command.add("--tokenizer", *tokenizer, "Makes the ids of detokenize (default: the synthetic one)")
      .value("FILE");
  return [suite, tokenizer] {
    write_out(text::bundled_cases(
        text::suite_named(*suite),
        tokenizer->empty() ? text::synthetic_tokenizer() : text::open_tokenizer(*tokenizer)));
    return exit_passed;
  };
}

}  // namespace step5::commands
