#include "tools/cli/text_io.hpp"

#include <cerrno>
#include <cstring>
#include <fstream>
#include <iostream>

#include "ref_cpu/base/error.hpp"
#include "ref_cpu/base/whole_input.hpp"
#include "ref_cpu/text/json_lines.hpp"
#include "tools/cli/command.hpp"

namespace step5::text {
namespace {

std::string read_utf8(const std::string& path, Content content) {
  std::string text = path == "-" ? read_standard_input(content) : read_whole(path, content);
  require_utf8(text, origin_of(path));
  return text;
}

Value read_json_file(const std::string& path) {
  return read_json(read_utf8(path, Content::document), origin_of(path));
}

}  // namespace

Origin origin_of(const std::string& path) { return {path == "-" ? "standard input" : path}; }

std::string read_text(const std::string& path) { return read_utf8(path, Content::plain); }

void answer_lines(const std::string& path, const std::function<Value(const Field&)>& answer) {
  std::ifstream file;
  if (path != "-") {
    file.open(path);
    if (!file) throw InputError("{}: cannot open: {}", path, std::strerror(errno));
  }
  JsonLineReader reader(path == "-" ? std::cin : file, origin_of(path).name);
  while (const std::optional<JsonLine> line = reader.next()) {
    write_out(to_json(answer(line->field())) + "\n");
  }
  if (std::ferror(stdin) != 0)
    throw InputError("standard input: cannot read: {}", std::strerror(errno));
}

Conversation read_and_warn(const Field& request) {
  std::vector<std::string> warnings;
  Conversation conversation = read_conversation(request, warnings);
  for (const std::string& warning : warnings) warn(warning);
  return conversation;
}

Conversation read_conversation_file(const std::string& path) {
  return read_and_warn({read_json_file(path), origin_of(path).name});
}

std::vector<Value> read_tools_file(const std::string& path) {
  const Origin origin = origin_of(path);
  const Value file = read_json_file(path);
  const Field source(file, origin.name);
  return read_tools(source.is(Value::Kind::object) ? source["tools"] : source);
}

std::string describe_calls(const Reply& reply) {
  std::string lines;
  for (const ToolCall& call : reply.calls) {
    lines += fmt::format("call = {}({})\n", call.name, to_json(call.arguments));
  }
  for (const auto& [kind, offset, message] : reply.problems) {
    lines += fmt::format("problem = {} call at offset {}: {}\n", name_of(kind), offset, message);
  }
  return lines;
}

}  // namespace step5::text
