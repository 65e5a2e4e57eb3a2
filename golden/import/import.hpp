// Turns an engine's own dump into a trace, by a map. docs/import.md has the map's format.
#pragma once

#include <functional>

#include "ref_cpu/base/file.hpp"
#include "ref_cpu/checkpoint/config.hpp"

namespace step5 {

struct ImportRequest {
  Path dump;  ///< a folder, or one file
  Path map;
  Path trace;
  Path tokens;  ///< if set, in place of the map's
  /// Told of each tap before work on it starts.
  std::function<void(const std::string& tap, Index done, Index total)> progress;
};

struct Imported {
  Index tokens = 0;
  std::vector<std::string> taps;  ///< in the model's order
  std::vector<std::string> warnings;
};

/// Holds one tap in memory at a time. The trace appears whole or not at all.
Imported import_trace(const Config& config, const ImportRequest& request);

}  // namespace step5
