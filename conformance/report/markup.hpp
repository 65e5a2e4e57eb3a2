#pragma once

#include <string>
#include <string_view>

namespace step5 {

/// Bytes that XML or HTML does not allow become '?'.
std::string fit_for_markup(std::string_view text);
/// The same, ready for an element or an attribute.
std::string escaped(std::string_view text);

/// Text for a terminal, which it cannot steer: control characters are spelt out.
std::string one_line(std::string_view text);
/// The same for each line, which gets the prefix and a line end.
std::string plain_lines(std::string_view text, std::string_view prefix = "");

}  // namespace step5
