#include "conformance/report/markup.hpp"

#include "ref_cpu/base/json.hpp"
#include "ref_cpu/checkpoint/safetensors.hpp"

namespace step5 {
namespace {

/// Valid UTF-8, without U+FFFE and U+FFFF, which XML forbids, and without the controls U+0080 to
/// U+009F, which terminals obey.
std::string mended(std::string_view text) {
  // The JSON library knows how to mend broken UTF-8.
  std::string valid = Json::parse(Json(text).dump(-1, ' ', false, Json::error_handler_t::replace));
  for (std::size_t at = 0; at < valid.size(); ++at) {
    const std::string_view rest = std::string_view(valid).substr(at);
    if (rest.starts_with("\xEF\xBF\xBE") || rest.starts_with("\xEF\xBF\xBF")) {
      valid.replace(at, 3, "?");
    } else if (rest[0] == '\xC2' && static_cast<unsigned char>(rest[1]) < 0xA0) {
      valid.replace(at, 2, "?");
    }
  }
  return valid;
}

}  // namespace

std::string escaped(std::string_view text) {
  std::string result;
  for (const char c : mended(text)) {
    if (std::string_view("<>&\"'").find(c) != std::string_view::npos) {
      result += "&#" + std::to_string(c) + ";";
    } else {
      result += static_cast<unsigned char>(c) < 0x20 && c != '\n' ? '?' : c;
    }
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
