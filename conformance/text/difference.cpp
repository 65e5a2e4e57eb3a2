#include "conformance/text/difference.hpp"

#include <fmt/core.h>

#include <algorithm>

namespace step5::text {
namespace {

constexpr std::size_t context_bytes = 24;

template <class Sequence>
std::size_t common_prefix(const Sequence& a, const Sequence& b) {
  return std::mismatch(a.begin(), a.end(), b.begin(), b.end()).first - a.begin();
}

/// The code point is given too, since the culprit is often invisible or a look-alike.
std::string show_from(std::string_view text, std::size_t at) {
  if (at == text.size()) return "the end";
  const std::string_view rest = text.substr(at);
  return fmt::format("{} (U+{:04X})", quote(abridge(rest, context_bytes)),
                     static_cast<unsigned>(first_character(rest).code));
}

std::string labelled(std::string_view label, const std::string& difference) {
  return difference.empty() ? "" : fmt::format("{}, {}", label, difference);
}

std::string call_difference(const ToolCall& expected, const ToolCall& found) {
  if (expected.name != found.name) {
    return labelled("name", first_difference(expected.name, found.name));
  }
  return labelled("arguments",
                  first_difference(to_json(expected.arguments), to_json(found.arguments)));
}

}  // namespace

std::string show_token(const Tokenizer& tokenizer, Token id) {
  std::string shown;
  for (std::string_view rest = tokenizer.bytes_of(id); !rest.empty();) {
    const Character character = first_character(rest);
    if (character.form == Character::Form::valid) {
      const std::string quoted = quote(rest.substr(0, character.size));
      shown.append(quoted, 1, quoted.size() - 2);
      rest.remove_prefix(character.size);
    } else {
      shown += fmt::format("\\x{:02X}", static_cast<unsigned char>(rest[0]));
      rest.remove_prefix(1);
    }
  }
  return fmt::format("\"{}\"", shown);
}

std::string first_difference(std::span<const Token> expected, std::span<const Token> found,
                             const Tokenizer* tokenizer) {
  const std::size_t at = common_prefix(expected, found);
  if (at == expected.size() && at == found.size()) return "";
  const auto show = [&](std::span<const Token> ids) -> std::string {
    if (at == ids.size()) return "the end";
    if (tokenizer == nullptr) return std::to_string(ids[at]);
    return fmt::format("{} {}", ids[at], show_token(*tokenizer, ids[at]));
  };
  return fmt::format("token {}: expected {}, found {}", at, show(expected), show(found));
}

std::string first_difference(std::string_view expected, std::string_view found) {
  if (expected == found) return "";
  const std::size_t at = start_of_character(expected, common_prefix(expected, found));
  const std::string_view same = expected.substr(0, at);
  const std::string_view context =
      same.substr(start_of_character(same, at - std::min(at, context_bytes)));
  return fmt::format("character {}{}: expected {}, found {}",
                     at - std::count_if(same.begin(), same.end(), is_continuation),
                     context.empty() ? "" : " after " + quote(context), show_from(expected, at),
                     show_from(found, at));
}

std::string first_difference(const Reply& expected, const Reply& found) {
  if (expected.reasoning != found.reasoning) {
    return labelled("reasoning", first_difference(expected.reasoning, found.reasoning));
  }
  if (expected.content != found.content) {
    return labelled("content", first_difference(expected.content, found.content));
  }
  if (expected.calls.size() != found.calls.size()) {
    return fmt::format("tool_calls: expected {}, found {}", expected.calls.size(),
                       found.calls.size());
  }
  const std::size_t at = common_prefix(expected.calls, found.calls);
  if (at == expected.calls.size()) return "";
  return labelled(fmt::format("tool_calls[{}]", at),
                  call_difference(expected.calls[at], found.calls[at]));
}

}  // namespace step5::text
