#pragma once

#include <fstream>

#include "ref_cpu/base/file.hpp"

namespace step5::certify {

/// What a port prints during one job. The file grows as the port speaks, so it can be followed. Of
/// a flood, only the start and the end are kept.
class Log {
 public:
  explicit Log(const Path& path);
  ~Log();

  void add(std::string_view text);
  /// The last lines.
  std::string tail() const;

 private:
  std::ofstream file_;
  Index bytes_ = 0;
  std::string end_;
};

}  // namespace step5::certify
