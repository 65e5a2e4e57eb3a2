#include "ref_cpu/text/utf8.hpp"

#include <algorithm>
#include <utility>

#include "ref_cpu/base/error.hpp"

namespace step5::text {
namespace {

using Form = Character::Form;

constexpr std::string_view replacement = "\uFFFD";

}  // namespace

Character first_character(std::string_view bytes) {
  const auto lead = static_cast<unsigned char>(bytes[0]);
  if (lead < 0x80) return {Form::valid, lead, 1};
  if (lead < 0xC2 || lead > 0xF4) return {Form::invalid, 0, 1};

  // The range of the second byte rules out overlong forms, surrogates and codes past U+10FFFF.
  unsigned least = lead == 0xE0 ? 0xA0 : lead == 0xF0 ? 0x90 : 0x80;
  unsigned most = lead == 0xED ? 0x9F : lead == 0xF4 ? 0x8F : 0xBF;
  const std::size_t size = lead < 0xE0 ? 2 : lead < 0xF0 ? 3 : 4;
  char32_t code = lead & 0x7F >> size;
  for (std::size_t i = 1; i < size; ++i, least = 0x80, most = 0xBF) {
    if (i == bytes.size()) return {Form::unfinished, 0, i};
    const auto byte = static_cast<unsigned char>(bytes[i]);
    if (byte < least || byte > most) return {Form::invalid, 0, i};
    code = code << 6 | (byte & 0x3F);
  }
  return {Form::valid, code, size};
}

std::string to_utf8(char32_t code) {
  if (code < 0x80) return {static_cast<char>(code)};
  std::string bytes(code < 0x800 ? 2 : code < 0x10000 ? 3 : 4, '\0');
  for (std::size_t i = bytes.size() - 1; i > 0; --i, code >>= 6) {
    bytes[i] = static_cast<char>(0x80 | (code & 0x3F));
  }
  bytes[0] = static_cast<char>(0xFF00 >> bytes.size() | code);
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
  for (std::size_t at = 0; at < bytes.size();) {
    const Character character = first_character(bytes.substr(at));
    if (character.form != Form::valid) {
      throw InputError("{}: found the byte 0x{:02X}, expected valid UTF-8",
                       origin.locate(bytes, at), static_cast<unsigned char>(bytes[at]));
    }
    at += character.size;
  }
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
