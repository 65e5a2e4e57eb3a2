#include <fmt/core.h>

#include <memory>

#include "ref_cpu/text/reply_parser.hpp"
#include "tools/cli/text_io.hpp"
#include "tools/commands/commands.hpp"

namespace step5::commands {
namespace {

using namespace text;

struct ParseOptions {
  std::string input = "-";
  std::string tools;
  bool jsonl = false;
};

ExitStatus run(const ParseOptions& options) {
  std::vector<Value> tools;
  if (!options.tools.empty()) tools = read_tools_file(options.tools);
  if (options.jsonl) {
    answer_lines(options.input, [&](const Field& item) {
      return to_value(
          parse_reply(item["output"].string(), item.has("tools") ? read_tools(item) : tools));
    });
    return exit_passed;
  }
  const std::string output = read_text(options.input);
  if (output.find("<tool_call>\r") != output.npos) {
    warn("the calls have carriage returns, which stay in their values; was the file converted?");
  }
  const Reply reply = parse_reply(output, tools);
  write_out(fmt::format("reasoning = {}\ncontent = {}\n{}", quote(reply.reasoning),
                        quote(reply.content), describe_calls(reply)));
  return reply.problems.empty() ? exit_passed : exit_failed;
}

}  // namespace

Action parse(Command& command) {
  const auto o = std::make_shared<ParseOptions>();
  command.describe("Split the model's output into reasoning, content and tool calls",
                   "step5 parse output.txt --tools tools.json");
  command.add("file", o->input, "The text after the prompt (default: standard input)")
      .value("FILE");
  command.add("--tools", o->tools, "JSON: the tools, whose schemas type the arguments")
      .value("FILE");
  command.flag(
      "--jsonl", o->jsonl,
      R"(Answer each line {"output", "tools"} with {"reasoning", "content", "tool_calls"})");
  return [o] { return run(*o); };
}

}  // namespace step5::commands
