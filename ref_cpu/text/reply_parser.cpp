#include "ref_cpu/text/reply_parser.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <utility>

#include "ref_cpu/text/markers.hpp"

namespace step5::text {
namespace {

constexpr std::string_view call_start = markers::call.text;
constexpr std::string_view call_end = markers::call_end.text;

struct TagMatch {
  std::string_view tag;  ///< the one that the text starts with, or empty
  bool undecided;        ///< the text ends inside what may be one
};

TagMatch match(std::string_view text, std::initializer_list<std::string_view> tags) {
  bool undecided = false;
  for (const std::string_view tag : tags) {
    if (text.starts_with(tag)) return {tag, false};
    undecided = undecided || tag.starts_with(text);
  }
  return {{}, undecided};
}

bool contains(std::string_view text, std::string_view part) { return text.find(part) != text.npos; }

std::string shown(std::string_view name) { return quote(abridge(name)); }

}  // namespace

Reply ReplyParser::feed(std::string_view chunk) {
  buffer_ += chunk;
  while (step()) {
  }
  return hand_over();
}

Reply ReplyParser::finish() {
  cursor_ = buffer_.size();
  if (state_ == State::value) {
    const bool was_closed =
        buffer_.find(tags::function_end, released_ + word_start_) != buffer_.npos;
    abandon_call(was_closed ? Problem::Kind::malformed : Problem::Kind::truncated,
                 fmt::format("the value of {} has no {}", shown(key_), tags::parameter_end));
  } else if (in_call()) {
    abandon_call(Problem::Kind::truncated, "the output ends inside a call");
  }
  (state_ == State::reasoning ? part_.reasoning : part_.content) += release();
  return hand_over();
}

bool ReplyParser::step() {
  switch (state_) {
    case State::reasoning:
      return step_through_reasoning();
    case State::content:
    case State::broken_block:
      return step_through_text();
    case State::before_function:
      return step_over_tag({tags::function});
    case State::between_parameters:
      return step_over_tag({tags::function_end, tags::parameter});
    case State::after_function:
      return step_over_tag({call_end});
    case State::name:
    case State::key:
      return step_through_name();
    case State::value:
      return step_through_value();
  }
  return false;
}

bool ReplyParser::step_through_reasoning() {
  const std::string_view tag = seek({markers::think_end.text, call_start, call_end});
  part_.reasoning += release();
  if (tag.empty()) return false;

  cursor_ += tag.size();
  if (tag == call_start) {
    call_in_reasoning_ = buffer_offset_ + Index(released_);
  } else if (tag != call_end) {
    released_ = cursor_;  // the marker belongs to neither side
    state_ = State::content;
  } else if (const std::optional<Index> offset = std::exchange(call_in_reasoning_, {})) {
    part_.problems.push_back({Problem::Kind::malformed, *offset,
                              fmt::format("a call comes before {}, and stays in the reasoning",
                                          markers::think_end.text)});
  }
  return true;
}

bool ReplyParser::step_through_text() {
  const std::string_view tag =
      state_ == State::content ? seek({call_start, tags::function}) : seek({call_start, call_end});
  part_.content += release();
  if (tag.empty()) return false;

  cursor_ += tag.size();
  if (tag == call_start) {
    state_ = State::before_function;
  } else if (tag == tags::function) {
    abandon_call(Problem::Kind::malformed, fmt::format("found {} outside {}", tag, call_start));
  } else {
    state_ = State::content;
  }
  return true;
}

bool ReplyParser::step_over_tag(Tags expected) {
  cursor_ = std::min(buffer_.find_first_not_of(" \t\r\n", cursor_), buffer_.size());
  const auto [tag, undecided] = match(std::string_view(buffer_).substr(cursor_), expected);
  if (undecided) return false;
  if (tag.empty()) {
    std::string names;
    for (const std::string_view name : expected) names.append(names.empty() ? "" : " or ") += name;
    abandon_call(Problem::Kind::malformed,
                 fmt::format("expected {} at offset {}", names, buffer_offset_ + cursor_));
    return true;
  }

  cursor_ += tag.size();
  word_start_ = cursor_ - released_;
  if (tag == tags::function) state_ = State::name;
  if (tag == tags::parameter) state_ = State::key;
  if (tag == tags::function_end) state_ = State::after_function;
  if (tag == call_end) end_call();
  return true;
}

bool ReplyParser::step_through_name() {
  cursor_ = std::min(buffer_.find_first_of(">\n", cursor_), buffer_.size());
  if (cursor_ == buffer_.size()) return false;
  const std::size_t start = released_ + word_start_;
  const std::string name = buffer_.substr(start, cursor_ - start);
  // A name that ran on to the next tag's ">" would swallow that tag, and an argument with it.
  if (buffer_[cursor_] == '\n' || contains(name, "</") || contains(name, tags::parameter)) {
    abandon_call(Problem::Kind::malformed,
                 fmt::format("the name {} has no closing >", shown(name)));
  } else if (state_ == State::name && name.empty()) {
    abandon_call(Problem::Kind::malformed, "the function has no name");
  } else {
    (state_ == State::name ? call_.name : key_) = name;
    state_ = state_ == State::name ? State::between_parameters : State::value;
    word_start_ = ++cursor_ - released_;
  }
  return true;
}

bool ReplyParser::step_through_value() {
  if (seek({tags::parameter_end}).empty()) return false;
  std::string_view text = std::string_view(buffer_).substr(0, cursor_);
  text.remove_prefix(released_ + word_start_);
  if (text.starts_with('\n')) text.remove_prefix(1);
  if (text.ends_with('\n')) text.remove_suffix(1);
  if (contains(text, tags::parameter)) {
    doubts_.push_back(fmt::format("the value of {} holds {}, so a {} may be missing", shown(key_),
                                  tags::parameter, tags::parameter_end));
  }
  call_.arguments.add(key_, types_.convert(call_.name, key_, text));
  cursor_ += tags::parameter_end.size();
  state_ = State::between_parameters;
  return true;
}

/// Moves the cursor to the next of the `wanted` tags and returns it. If there is none, returns
/// nothing and stops where one may yet begin.
std::string_view ReplyParser::seek(Tags wanted) {
  for (; (cursor_ = buffer_.find('<', cursor_)) != buffer_.npos; ++cursor_) {
    const auto [tag, undecided] = match(std::string_view(buffer_).substr(cursor_), wanted);
    if (!tag.empty() || undecided) return tag;
  }
  cursor_ = buffer_.size();
  return {};
}

/// Takes the text up to the cursor.
std::string_view ReplyParser::release() {
  const std::size_t start = std::exchange(released_, cursor_);
  return std::string_view(buffer_).substr(start, cursor_ - start);
}

void ReplyParser::end_call() {
  if (const std::optional<std::string> key = call_.arguments.merge_repeated_keys()) {
    doubts_.push_back(fmt::format("{} is given more than once; the last is kept", shown(*key)));
  }
  for (std::string& doubt : std::exchange(doubts_, {})) {
    part_.problems.push_back(
        {Problem::Kind::ambiguous, buffer_offset_ + Index(released_), std::move(doubt)});
  }
  part_.calls.push_back(std::exchange(call_, {}));
  released_ = cursor_;
  state_ = State::content;
}

/// The block has not been released, so all of it goes on to become content.
void ReplyParser::abandon_call(Problem::Kind kind, std::string message) {
  part_.problems.push_back({kind, buffer_offset_ + Index(released_), std::move(message)});
  call_ = {};
  doubts_.clear();
  state_ = State::broken_block;
}

Reply ReplyParser::hand_over() {
  buffer_.erase(0, released_);
  buffer_offset_ += Index(released_);
  cursor_ -= std::exchange(released_, 0);
  return std::exchange(part_, {});
}

Reply parse_reply(std::string_view output, const std::vector<Value>& tools,
                  ReplyParser::Start start) {
  ReplyParser parser(tools, start);
  Reply reply = parser.feed(output);
  reply += parser.finish();
  return reply;
}

}  // namespace step5::text
