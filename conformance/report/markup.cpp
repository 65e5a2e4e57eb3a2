#include "conformance/report/markup.hpp"

#include <utf8.h>

#include <algorithm>

#include "ref_cpu/checkpoint/safetensors.hpp"

namespace step5 {
namespace {

/// Valid UTF-8, without U+FFFE and U+FFFF, which XML forbids, and without the controls U+0080 to
/// U+009F, which terminals obey.
std::string mended(std::string_view text) {
  std::u32string codes = utf8::utf8to32(utf8::replace_invalid(text));
  const auto is_unsafe = [](char32_t c) {
    return (c >= 0x80 && c < 0xA0) || c == 0xFFFE || c == 0xFFFF;
  };
  std::ranges::replace_if(codes, is_unsafe, U'?');
  return utf8::utf32to8(codes);
}

}  // namespace

std::string fit_for_markup(std::string_view text) {
  std::string valid = mended(text);
  std::ranges::replace_if(
      valid, [](unsigned char c) { return c < 0x20 && c != '\n'; }, '?');
  return valid;
}

std::string escaped(std::string_view text) {
  std::string result;
  for (const char c : fit_for_markup(text)) {
    const bool is_special = std::string_view("<>&\"'").find(c) != std::string_view::npos;
    result += is_special ? "&#" + std::to_string(c) + ";" : std::string(1, c);
  }
  return result;
}

std::string one_line(std::string_view text) { return printable(mended(text)); }

std::string plain_lines(std::string_view text, std::string_view prefix) {
  std::string result;
  while (!text.empty()) {
    const std::string_view line = text.substr(0, text.find('\n'));
    result.append(prefix).append(one_line(line)) += '\n';
    text.remove_prefix(std::min(line.size() + 1, text.size()));
  }
  return result;
}

}  // namespace step5
