// Chat framing: a conversation as the text that the model reads.
#pragma once

#include "ref_cpu/text/value.hpp"

namespace step5::text {

struct ToolCall {
  std::string name;
  Value arguments = Value::object();

  bool operator==(const ToolCall&) const = default;
};

struct Message {
  /// `observation` is a system message of that name. The format leaves `unknown` roles out.
  enum class Role { system, observation, user, assistant, tool, unknown };

  Role role = Role::user;
  std::string content;
  std::optional<std::string> reasoning;  ///< if absent, it is looked for in the content
  std::vector<ToolCall> calls;
};

struct Conversation {
  std::vector<Message> messages;
  std::vector<Value> tools;
  std::optional<std::string> reasoning_effort;
  bool preserve_thinking = true;
  bool add_generation_prompt = false;
};

std::string frame(const Conversation& conversation);
/// One <tool_call> block.
std::string frame(const ToolCall& call);

/// Reads a list of messages, or an object with `messages`, `tools` and the options. Adds a line to
/// `warnings` for each message or part that the format leaves out.
Conversation read_conversation(const Field& request, std::vector<std::string>& warnings);
/// A list of tools, or the `tools` of an object.
std::vector<Value> read_tools(const Field& source);
/// Reads {"name", "arguments"}, bare or under "function". The arguments may be a string of JSON.
ToolCall read_call(const Field& call);

}  // namespace step5::text
