#include "ref_cpu/text/reply.hpp"

namespace step5::text {

Reply& Reply::operator+=(const Reply& part) {
  reasoning += part.reasoning;
  content += part.content;
  calls.insert(calls.end(), part.calls.begin(), part.calls.end());
  problems.insert(problems.end(), part.problems.begin(), part.problems.end());
  return *this;
}

std::string_view name_of(Problem::Kind kind) {
  constexpr std::string_view names[] = {"truncated", "malformed", "ambiguous"};
  return names[static_cast<int>(kind)];
}

Value to_value(const Reply& reply) {
  Value calls = Value::array();
  for (const ToolCall& call : reply.calls) {
    calls.items.emplace_back(Value::object())
        .add("name", Value::string(call.name))
        .add("arguments", call.arguments);
  }
  Value problems = Value::array();
  for (const Problem& problem : reply.problems) {
    problems.items.emplace_back(Value::object())
        .add("kind", Value::string(name_of(problem.kind)))
        .add("offset", Value::integer(problem.offset))
        .add("message", Value::string(problem.message));
  }
  Value result = Value::object();
  result.add("reasoning", Value::string(reply.reasoning))
      .add("content", Value::string(reply.content))
      .add("tool_calls", std::move(calls));
  if (!reply.problems.empty()) result.add("problems", std::move(problems));
  return result;
}

}  // namespace step5::text
