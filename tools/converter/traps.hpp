#pragma once

#include "tools/converter/headers.hpp"

namespace step5::converter {

/// Adds a warning for each thing about the checkpoint that ports are known to get wrong.
void warn_of_traps(const Model& model, const Headers& headers, Inspection& inspection);

/// Such as "0-2, 91".
std::string as_ranges(const std::vector<Index>& ascending);

}  // namespace step5::converter
