#pragma once

#include "ref_cpu/text/argument_types.hpp"
#include "ref_cpu/text/reply.hpp"

namespace step5::text {

/// Parses what the model writes after the generation prompt, as it arrives:
///
///     output    = reasoning [ "</think>" { content | call } ]
///     call      = "<tool_call>" "<function=" name ">" { parameter } "</function>" "</tool_call>"
///     parameter = "<parameter=" key ">" value "</parameter>"
///
/// White space may stand between the tags of a call. The parts that feed() and finish() return add
/// up to the same reply however the output is cut. A call is returned only once it is whole.
class ReplyParser {
 public:
  /// The generation prompt leaves the model reasoning; another prompt may not.
  enum class Start { reasoning, content };

  explicit ReplyParser(const std::vector<Value>& tools, Start start = Start::reasoning)
      : types_(tools), state_(start == Start::reasoning ? State::reasoning : State::content) {}

  /// Returns what `chunk` settles. Text that may yet turn out to be a marker is held back.
  Reply feed(std::string_view chunk);
  /// Ends the output, and returns what was held back.
  Reply finish();

 private:
  enum class State {
    reasoning,
    content,
    broken_block,  // content, whose tags have been reported already
    // Inside a call:
    before_function,
    name,
    between_parameters,
    key,
    value,
    after_function,
  };
  using Tags = std::initializer_list<std::string_view>;

  /// False when nothing more can be settled without more output.
  bool step();
  bool step_through_reasoning();
  bool step_through_text();
  bool step_over_tag(Tags expected);
  bool step_through_name();
  bool step_through_value();

  std::string_view seek(Tags wanted);
  std::string_view release();
  void end_call();
  void abandon_call(Problem::Kind kind, std::string message);
  Reply hand_over();
  bool in_call() const { return state_ >= State::before_function; }

  ArgumentTypes types_;
  State state_;
  std::string buffer_;
  Index buffer_offset_ = 0;     // of buffer_ in the output
  std::size_t released_ = 0;    // all before it is in a reply; in a call, the call's start
  std::size_t word_start_ = 0;  // of the name, key or value being read, from released_
  std::size_t cursor_ = 0;      // all before it has been examined

  std::optional<Index> call_in_reasoning_;  // the offset of one that is open
  ToolCall call_;
  std::string key_;
  std::vector<std::string> doubts_;  // about call_
  Reply part_;
};

Reply parse_reply(std::string_view output, const std::vector<Value>& tools,
                  ReplyParser::Start start = ReplyParser::Start::reasoning);

}  // namespace step5::text
