// What the model's output means.
#pragma once

#include "ref_cpu/text/chat.hpp"

namespace step5::text {

struct Problem {
  enum class Kind {
    truncated,  ///< the output ends inside a call; its text is left in the content
    malformed,  ///< a block breaks the format; its text is left in the content
    ambiguous,  ///< a call is returned, but an argument may have been meant otherwise
  };

  Kind kind;
  Index offset;  ///< where the block starts in the output, in bytes
  std::string message;

  bool operator==(const Problem&) const = default;
};

struct Reply {
  std::string reasoning;
  std::string content;
  std::vector<ToolCall> calls;
  std::vector<Problem> problems;

  /// Appends the next part of a streamed reply.
  Reply& operator+=(const Reply& part);
  bool operator==(const Reply&) const = default;
};

std::string_view name_of(Problem::Kind kind);

/// {"reasoning", "content", "tool_calls"}, and "problems" if there are any.
Value to_value(const Reply& reply);

}  // namespace step5::text
