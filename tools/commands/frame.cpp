#include <memory>

#include "tools/cli/text_io.hpp"
#include "tools/commands/commands.hpp"

namespace step5::commands {
namespace {

struct FrameOptions {
  std::string input = "-";
  bool jsonl = false;
  bool generation_prompt = false;
};

ExitStatus run(const FrameOptions& options) {
  const auto prompt_of = [&](text::Conversation conversation) {
    if (options.generation_prompt) conversation.add_generation_prompt = true;
    return text::frame(conversation);
  };
  if (options.jsonl) {
    text::answer_lines(options.input, [&](const text::Field& item) {
      const std::string prompt = prompt_of(text::read_and_warn(item));
      return text::Value::object().add("prompt", text::Value::string(prompt));
    });
  } else {
    // No newline is added, so that the prompt can be piped into `tokenize`.
    write_out(prompt_of(text::read_conversation_file(options.input)));
  }
  return exit_passed;
}

}  // namespace

Action frame(Command& command) {
  const auto o = std::make_shared<FrameOptions>();
  command.describe(
      "Turn a conversation into the prompt that the model reads",
      R"(echo '[{"role": "user", "content": "Hi"}]' | step5 frame --generation-prompt)");
  command.add("file", o->input, "JSON: messages, or a request (default: standard input)")
      .value("FILE");
  command.flag("--generation-prompt", o->generation_prompt, "End by opening the assistant's turn");
  command.flag("--jsonl", o->jsonl,
               R"(Answer each line {"messages", "tools", "kwargs"} with {"prompt"})");
  return [o] { return run(*o); };
}

}  // namespace step5::commands
