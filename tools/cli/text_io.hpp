// Input and output that the text subcommands share. The path "-" is standard input.
#pragma once

#include <functional>

#include "ref_cpu/text/reply.hpp"
#include "tools/cli/output.hpp"

namespace step5::text {

Origin origin_of(const std::string& path);
/// The bytes as they stand, which must be UTF-8.
std::string read_text(const std::string& path);

/// Answers each line of JSON with one line.
void answer_lines(const std::string& path, const std::function<Value(const Field&)>& answer);

/// As read_conversation(), with the warnings sent to standard error.
Conversation read_and_warn(const Field& request);
Conversation read_conversation_file(const std::string& path);
std::vector<Value> read_tools_file(const std::string& path);

/// `call = name({…})` for each call and `problem = …` for each problem.
std::string describe_calls(const Reply& reply);

}  // namespace step5::text
