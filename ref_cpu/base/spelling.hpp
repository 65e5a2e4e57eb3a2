#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace step5 {

/// The candidate that is fewest edits away from a word, for a message about a misspelling.
std::string nearest_spelling(std::string_view word, const std::vector<std::string>& candidates);

}  // namespace step5
