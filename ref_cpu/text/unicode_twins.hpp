#pragma once

#include <string>
#include <string_view>

namespace step5::text {

/// Hugging Face tokenizers classifies characters by Unicode 16. PCRE2 10.42 knows Unicode 14, where
/// the pink heart is no symbol, and takes U+180E for white space. Returns `text` with each such
/// character replaced by a twin: an old character of the right general category and the same length
/// in UTF-8. Patterns that are matched against the result cut where that library cuts.
std::string with_unicode_twins(std::string_view text);

}  // namespace step5::text
