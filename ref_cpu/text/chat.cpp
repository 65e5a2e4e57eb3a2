#include "ref_cpu/text/chat.hpp"

#include "ref_cpu/text/markers.hpp"

namespace step5::text {
namespace {

using Role = Message::Role;

// The model was trained on these words, so every byte counts.
constexpr std::string_view before_tools =
    "# Tools\n\nYou have access to the following functions in JSONSchema format:\n\n<tools>";
constexpr std::string_view after_tools = R"(
</tools>

If you choose to call a function ONLY reply in the following format with NO suffix:

<tool_call>
<function=example_function_name>
<parameter=example_parameter_1>
value_1
</parameter>
<parameter=example_parameter_2>
This is the value for the second parameter
that can span
multiple lines
</parameter>
</function>
</tool_call>

<IMPORTANT>
Reminder:
- Function calls MUST follow the specified format: an inner <function=...>
...
</function> block must be nested within <tool_call>
...
</tool_call> XML tags
- Required parameters MUST be specified
</IMPORTANT>)";

template <class... Parts>
std::string join(const Parts&... parts) {
  std::string text;
  (text.append(parts), ...);
  return text;
}

std::string turn(std::string_view role, std::string_view body) {
  return join(markers::turn.text, role, "\n", body, markers::turn_end.text, "\n");
}

std::string opening_turn(const Conversation& conversation, const Message* system) {
  const bool has_tools = !conversation.tools.empty();
  if (!has_tools && system == nullptr && !conversation.reasoning_effort) return "";
  std::string body;
  if (conversation.reasoning_effort) {
    body += join("Reasoning: ", *conversation.reasoning_effort, "\n\n");
  }
  if (system != nullptr) body += join(system->content, has_tools ? "\n\n" : "");
  if (has_tools) {
    body += before_tools;
    for (const Value& tool : conversation.tools) body += join("\n", to_json(tool));
    body += after_tools;
  }
  return turn("system", body);
}

std::string_view without_leading_newlines(std::string_view text) {
  while (text.starts_with('\n')) text.remove_prefix(1);
  return text;
}

std::string_view after_last(std::string_view marker, std::string_view text) {
  const std::size_t at = text.rfind(marker);
  return at == text.npos ? text : text.substr(at + marker.size());
}

struct Thought {
  std::string_view reasoning, content;
};

Thought separate_reasoning(const Message& message) {
  const std::string_view content = message.content;
  if (message.reasoning) return {*message.reasoning, content};
  const std::size_t end = content.find(markers::think_end.text);
  if (end == content.npos) return {"", content};
  std::string_view reasoning = after_last(markers::think.text, content.substr(0, end));
  while (reasoning.ends_with('\n')) reasoning.remove_suffix(1);
  return {without_leading_newlines(reasoning),
          without_leading_newlines(after_last(markers::think_end.text, content))};
}

std::string assistant_turn(const Message& message, bool with_reasoning) {
  const auto [reasoning, content] = separate_reasoning(message);
  std::string body;
  if (with_reasoning) body = join(markers::think.text, reasoning, markers::think_end.text);
  body += content;
  for (const ToolCall& call : message.calls) body += frame(call);
  return turn("assistant", body);
}

/// The last user message that is not a wrapped tool result; failing that, the last message.
Index last_query(const std::vector<Message>& messages) {
  for (Index i = std::ssize(messages) - 1; i >= 0; --i) {
    const bool is_result = messages[i].content.starts_with(markers::result.text) &&
                           messages[i].content.ends_with(markers::result_end.text);
    if (messages[i].role == Role::user && !is_result) return i;
  }
  return std::ssize(messages) - 1;
}

/// Lists and objects are JSON, but a scalar is spelled as Python's str() spells it.
std::string spell_argument(const Value& value) {
  if (value.kind == Value::Kind::string) return value.text;
  if (value.kind == Value::Kind::null) return "None";
  if (value.kind == Value::Kind::boolean) return value == Value::boolean(true) ? "True" : "False";
  return to_json(value);
}

}  // namespace

std::string frame(const ToolCall& call) {
  std::string text = join(markers::call.text, "\n", tags::function, call.name, ">\n");
  for (std::size_t i = 0; i < call.arguments.keys.size(); ++i) {
    text += join(tags::parameter, call.arguments.keys[i], ">\n",
                 spell_argument(call.arguments.items[i]), "\n", tags::parameter_end, "\n");
  }
  return join(text, tags::function_end, "\n", markers::call_end.text);
}

std::string frame(const Conversation& conversation) {
  const std::vector<Message>& messages = conversation.messages;
  const Index count = std::ssize(messages);
  const bool opens_with_system =
      count > 0 && (messages[0].role == Role::system || messages[0].role == Role::observation);
  std::string prompt = join(markers::begin.text,
                            opening_turn(conversation, opens_with_system ? &messages[0] : nullptr));

  const Index query = last_query(messages);
  std::string results;  // of consecutive tool messages, which share a turn
  for (Index i = opens_with_system ? 1 : 0; i < count; ++i) {
    const Message& message = messages[i];
    switch (message.role) {
      case Role::system:
        prompt += turn("system", message.content);
        break;
      case Role::observation:
        prompt += turn("observation", message.content);
        break;
      case Role::user:
        prompt += turn("user", message.content);
        break;
      case Role::assistant:
        prompt += assistant_turn(message, conversation.preserve_thinking || i > query);
        break;
      case Role::tool:
        results += join(markers::result.text, message.content, markers::result_end.text);
        if (i + 1 < count && messages[i + 1].role == Role::tool) break;
        prompt += turn("tool_response", results);
        results.clear();
        break;
      case Role::unknown:
        break;
    }
  }
  if (conversation.add_generation_prompt) {
    prompt += join(markers::turn.text, "assistant\n", markers::think.text);  // and no newline
  }
  return prompt;
}

}  // namespace step5::text
