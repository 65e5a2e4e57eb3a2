// The bundled suite.
#pragma once

#include <functional>

#include "conformance/backends.hpp"
#include "conformance/outcome.hpp"

namespace step5 {

struct ConformOptions {
  Path golden;  ///< the folder with vendor/ and digests/
  std::vector<Backend> backends;
  /// Adds what takes minutes on a CPU.
  bool slow = false;
  std::string tokenizer;  ///< the user's own tokenizer.json, or empty
  /// Is told what is being checked. It may be empty.
  std::function<void(std::string_view)> on_start;
};

/// Shows each outcome as soon as it is known. What a missing device prevents is shown as skipped.
void conform(const ConformOptions& options, const std::function<void(const Outcome&)>& show);

}  // namespace step5
