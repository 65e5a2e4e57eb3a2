// Reads a conversation from the JSON that chat APIs and chat templates take.
#include "ref_cpu/base/error.hpp"
#include "ref_cpu/text/chat.hpp"
#include "ref_cpu/text/markers.hpp"

namespace step5::text {
namespace {

using Kind = Value::Kind;
using Role = Message::Role;
using Warnings = std::vector<std::string>;

void warn_left_out(const Field& field, Warnings& warnings) {
  warnings.push_back(fmt::format("{} is {}, which the chat format leaves out", field.place(),
                                 abridge(to_json(field.value()))));
}

bool holds(const Field& field, std::string_view key, std::string_view text) {
  const Value* value = field.value().find(key);
  return value != nullptr && *value == Value::string(text);
}

const std::string& text_of(const Field& part) {
  return part[part.has("value") ? "value" : "text"].string();
}

std::string read_content(const Field& content, Warnings& warnings) {
  if (content.is(Kind::string)) return content.string();
  if (content.is(Kind::object)) return text_of(content);
  if (!content.is(Kind::array)) content.fail("a string, a list of parts or null");
  std::string text;
  bool follows_text = false;
  for (const Field& part : content.list()) {
    if (holds(part, "type", "text")) {
      if (follows_text) text += ' ';
      text += text_of(part);
      follows_text = true;
    } else if (holds(part, "type", "image")) {
      text += markers::image.text;
      follows_text = false;
    } else {
      warn_left_out(part, warnings);
    }
  }
  return text;
}

Role read_role(const Field& message) {
  const std::string& role = message["role"].string();
  if (role == "user") return Role::user;
  if (role == "assistant") return Role::assistant;
  if (role == "tool") return Role::tool;
  if (role != "system") return Role::unknown;
  return holds(message, "name", "observation") ? Role::observation : Role::system;
}

Message read_message(const Field& field, Warnings& warnings) {
  Message message{read_role(field)};
  if (message.role == Role::unknown) {
    warn_left_out(field["role"], warnings);
    return message;
  }
  if (field.has("content")) message.content = read_content(field["content"], warnings);
  if (message.role != Role::assistant) return message;

  if (field.has("reasoning_content") && field["reasoning_content"].is(Kind::string)) {
    message.reasoning = field["reasoning_content"].string();
  } else {
    for (const std::string_view key : {"reasoning_content", "reasoning"}) {
      if (field.has(key)) warn_left_out(field[key], warnings);
    }
  }
  if (field.has("tool_calls")) {
    for (const Field& call : field["tool_calls"].list()) message.calls.push_back(read_call(call));
  }
  return message;
}

/// As in the template, a null is a value: it turns a switch off, and is no reasoning effort.
void read_options(const Field& options, Conversation& conversation) {
  const auto given = [&](std::string_view key) { return options.object().find(key) != nullptr; };
  if (given("reasoning_effort")) {
    conversation.reasoning_effort = options["reasoning_effort"].string();
  }
  if (given("preserve_thinking"))
    conversation.preserve_thinking = options.flag("preserve_thinking");
  if (given("add_generation_prompt")) {
    conversation.add_generation_prompt = options.flag("add_generation_prompt");
  }
}

}  // namespace

ToolCall read_call(const Field& call) {
  const Field function = call.has("function") ? call["function"] : call;
  ToolCall result{function["name"].string()};
  if (function.object().find("arguments") == nullptr) return result;
  const Field arguments = function["arguments"];
  result.arguments = arguments.is(Kind::string) ? read_json(arguments.string(), {arguments.place()})
                                                : arguments.value();
  if (result.arguments.kind != Kind::object) arguments.fail("an object, or one as a JSON string");
  return result;
}

std::vector<Value> read_tools(const Field& source) {
  if (source.is(Kind::object) && !source.has("tools")) return {};
  std::vector<Value> tools;
  for (const Field& tool : (source.is(Kind::object) ? source["tools"] : source).list()) {
    tools.push_back(tool.object());
  }
  return tools;
}

Conversation read_conversation(const Field& request, Warnings& warnings) {
  Conversation conversation;
  const Field messages = request.is(Kind::array) ? request : request["messages"];
  for (const Field& message : messages.list()) {
    conversation.messages.push_back(read_message(message, warnings));
  }
  if (conversation.messages.empty()) messages.fail("at least one message");
  if (request.is(Kind::array)) return conversation;

  conversation.tools = read_tools(request);
  read_options(request, conversation);
  for (const std::string_view key : {"chat_template_kwargs", "kwargs"}) {
    if (request.has(key)) read_options(request[key], conversation);
  }
  return conversation;
}

}  // namespace step5::text
