#pragma once

#include <string>
#include <string_view>

namespace step5 {

/// Text for XML or HTML, in an element or an attribute. Bytes that neither allows become '?'.
std::string escaped(std::string_view text);

}  // namespace step5
