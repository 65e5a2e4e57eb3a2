// The text suites, run on this project's own text layer.
#pragma once

#include <string>
#include <vector>

#include "conformance/outcome.hpp"

namespace step5::text {

/// `tokenizer` names the user's own tokenizer.json. If it is empty, that check is skipped.
std::vector<Outcome> run_suites(const std::string& tokenizer = "");

}  // namespace step5::text
