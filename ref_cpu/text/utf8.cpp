#include "ref_cpu/text/utf8.hpp"

#include <utf8.h>

#include <algorithm>
#include <utility>

#include "ref_cpu/base/error.hpp"

namespace step5::text {
namespace {

using Form = Character::Form;

constexpr std::string_view replacement = "\uFFFD";

bool starts_validly(std::string_view bytes) { return utf8::find_invalid(bytes) != 0; }

bool can_be_completed(std::string_view start) {
  return starts_validly(std::string(start) + "\x80\x80\x80") ||
         starts_validly(std::string(start) + "\xBF\x80\x80");
}

}  // namespace

Character first_character(std::string_view bytes) {
  const std::string_view start = bytes.substr(0, 4);
  if (const char* end = start.data(); starts_validly(start)) {
    const char32_t code = utf8::unchecked::next(end);
    return {Form::valid, code, static_cast<std::size_t>(end - start.data())};
  }
  // As in Python, the longest start of a character makes one U+FFFD.
  std::size_t size = 0;
  while (size < start.size() && can_be_completed(start.substr(0, size + 1))) ++size;
  return {size == bytes.size() ? Form::unfinished : Form::invalid, 0,
          std::max<std::size_t>(size, 1)};
}

std::string to_utf8(char32_t code) {
  std::string bytes;
  utf8::unchecked::append(code, std::back_inserter(bytes));
  return bytes;
}

std::size_t start_of_character(std::string_view text, std::size_t at) {
  while (at > 0 && at < text.size() && is_continuation(text[at])) --at;
  return at;
}

std::string Origin::locate(std::string_view text, std::size_t position) const {
  const std::string_view before = text.substr(0, position);
  const std::size_t line_start = before.rfind('\n') + 1;  // npos wraps to 0
  return fmt::format("{}: line {}, offset {}", name,
                     first_line + std::count(before.begin(), before.end(), '\n'),
                     before.size() - line_start);
}

void require_utf8(std::string_view bytes, const Origin& origin) {
  if (bytes.starts_with("\xFF\xFE") || bytes.starts_with("\xFE\xFF")) {
    throw InputError("{}: found a UTF-16 byte order mark, expected UTF-8", origin.locate(bytes, 0));
  }
  const std::size_t at = utf8::find_invalid(bytes);
  if (at == bytes.npos) return;
  throw InputError("{}: found the byte 0x{:02X}, expected valid UTF-8", origin.locate(bytes, at),
                   static_cast<unsigned char>(bytes[at]));
}

std::string Utf8Stream::push(std::string_view bytes) {
  held_ += bytes;
  std::string text;
  std::string_view rest = held_;
  while (!rest.empty()) {
    const Character character = first_character(rest);
    if (character.form == Form::unfinished) break;
    text += character.form == Form::valid ? rest.substr(0, character.size) : replacement;
    rest.remove_prefix(character.size);
  }
  held_.erase(0, held_.size() - rest.size());
  return text;
}

std::string Utf8Stream::finish() {
  return std::string(std::exchange(held_, "").empty() ? "" : replacement);
}

}  // namespace step5::text
