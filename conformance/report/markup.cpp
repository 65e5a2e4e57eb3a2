#include "conformance/report/markup.hpp"

#include "ref_cpu/base/json.hpp"

namespace step5 {

std::string escaped(std::string_view text) {
  // The JSON library knows how to mend broken UTF-8.
  const std::string valid =
      Json::parse(Json(text).dump(-1, ' ', false, Json::error_handler_t::replace));
  std::string result;
  for (const char c : valid) {
    if (std::string_view("<>&\"'").find(c) != std::string_view::npos) {
      result += "&#" + std::to_string(c) + ";";
    } else {
      result += static_cast<unsigned char>(c) < 0x20 && c != '\n' ? '?' : c;
    }
  }
  return result;
}

}  // namespace step5
