// Files that people give in place of the one that was asked for.
#pragma once

#include <string_view>

namespace step5 {

/// If `content` is recognised as something else, such as a Git LFS
/// pointer, a web page, an archive or UTF-16 text, an InputError says so and what was `expected`.
void refuse_mistaken_file(std::string_view content, std::string_view origin,
                          std::string_view expected);

}  // namespace step5
