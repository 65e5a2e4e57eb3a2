#pragma once

#include "golden/converter/headers.hpp"

namespace step5::converter {

/// Adds a warning for each thing about the checkpoint that ports are known to get wrong.
void warn_of_traps(const Model& model, const Headers& headers, Inspection& inspection);

}  // namespace step5::converter
