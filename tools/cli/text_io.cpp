#include "tools/cli/text_io.hpp"

#include <array>
#include <cerrno>
#include <cstring>
#include <fstream>
#include <iostream>

#include "ref_cpu/base/error.hpp"
#include "ref_cpu/base/file.hpp"
#include "ref_cpu/base/limits.hpp"
#include "ref_cpu/text/json_lines.hpp"
#include "tools/cli/command.hpp"

namespace step5::text {
namespace {

void check_standard_input() {
  if (std::ferror(stdin) == 0) return;
  throw InputError("standard input: cannot read: {}", std::strerror(errno));
}

std::string read_standard_input() {
  std::string text;
  std::array<char, 1 << 16> buffer{};
  while (const std::size_t count = std::fread(buffer.data(), 1, buffer.size(), stdin)) {
    if (static_cast<Index>(text.size() + count) > limits::file_bytes) {
      throw InputError("standard input: is too long, expected at most {} bytes",
                       limits::file_bytes);
    }
    text.append(buffer.data(), count);
  }
  check_standard_input();
  return text;
}

}  // namespace

Origin origin_of(const std::string& path) { return {path == "-" ? "standard input" : path}; }

std::string read_text(const std::string& path) {
  std::string text = path == "-" ? read_standard_input() : read_file(path);
  require_utf8(text, origin_of(path));
  return text;
}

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
  check_standard_input();
}

Conversation read_and_warn(const Field& request) {
  std::vector<std::string> warnings;
  Conversation conversation = read_conversation(request, warnings);
  for (const std::string& warning : warnings) warn(warning);
  return conversation;
}

Conversation read_conversation_file(const std::string& path) {
  const Origin origin = origin_of(path);
  return read_and_warn({read_json(read_text(path), origin), origin.name});
}

std::vector<Value> read_tools_file(const std::string& path) {
  const Origin origin = origin_of(path);
  const Value file = read_json(read_text(path), origin);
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
