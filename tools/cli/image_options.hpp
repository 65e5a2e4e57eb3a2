// The rows that replace a prompt's image placeholders, as `record` and `bisect` take them.
#pragma once

#include "golden/images.hpp"
#include "tools/cli/command.hpp"

namespace step5 {

struct ImageOptions {
  void declare(Command& command);

  /// Those of the option, or else those of the trace that the tokens come from.
  std::optional<ImageInput> rows(const Path& token_file) const;

  std::vector<std::string> files;
};

}  // namespace step5
