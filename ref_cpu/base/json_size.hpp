// Holds JSON to its limits before it is parsed: a parsed value takes up to fifty times its text.
#pragma once

#include <string>
#include <string_view>

#include "ref_cpu/base/index.hpp"

namespace step5 {

/// Empty, or the limit that the text passes, such as "at most 10000000 values". `most_keys`
/// is for each object.
std::string exceeded_json_limit(std::string_view text, Index most_keys);

/// An InputError for JSON with too many keys to be kept in order, which takes quadratic time.
void require_few_keys(std::string_view text, std::string_view origin);

}  // namespace step5
