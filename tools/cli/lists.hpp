// Numbers and lists of numbers on the command line. `option` names the culprit in errors.
#pragma once

#include <string_view>

#include "ref_cpu/model/rows.hpp"

namespace step5 {

Index parse_count(std::string_view text, Index least, Index most, std::string_view option);

/// Such as "0,7,20-23", with both ends of a range included. Every entry must be below `end`.
Positions parse_list(std::string_view text, Index end, std::string_view option);

}  // namespace step5
