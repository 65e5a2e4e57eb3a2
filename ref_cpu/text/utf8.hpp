#pragma once

#include <string>
#include <string_view>

#include "ref_cpu/base/index.hpp"

namespace step5::text {

struct Character {
  enum class Form { valid, invalid, unfinished };

  Form form;
  char32_t code;
  std::size_t size;  ///< in bytes; of a bad sequence, those that one U+FFFD stands for
};

/// `bytes` must not be empty.
Character first_character(std::string_view bytes);
std::string to_utf8(char32_t code);

constexpr bool is_continuation(char byte) { return (byte & 0xC0) == 0x80; }
/// Steps back to the first byte of the character that holds byte `at`.
std::size_t start_of_character(std::string_view text, std::size_t at);

/// Where some text came from, for messages.
struct Origin {
  std::string name;
  Index first_line = 1;

  /// Such as "cases.jsonl: line 3, offset 17". The offset counts the line's bytes from 0.
  std::string locate(std::string_view text, std::size_t position) const;
};

/// An InputError with the line and offset of the first bad byte.
void require_utf8(std::string_view bytes, const Origin& origin);

/// Turns bytes into valid UTF-8 as they arrive. Each bad sequence becomes U+FFFD.
class Utf8Stream {
 public:
  /// The characters that `bytes` completes.
  std::string push(std::string_view bytes);
  /// U+FFFD if the stream stopped inside a character.
  std::string finish();

 private:
  std::string held_;
};

}  // namespace step5::text
