// Progress: one line on standard error that the next replaces. A pipe or a file gets nothing.
#pragma once

#include <string>
#include <string_view>

#include "ref_cpu/base/index.hpp"

namespace step5 {

/// Leaves the line empty when it ends. What is printed through output.hpp empties it too.
class StatusLine {
 public:
  StatusLine() = default;
  StatusLine(const StatusLine&) = delete;
  StatusLine& operator=(const StatusLine&) = delete;
  ~StatusLine() { clear(); }

  void operator()(std::string_view activity) const;
  /// Which of several items is being worked on.
  void operator()(const std::string& item, Index done, Index total) const;

  /// Safe in a signal handler.
  static void clear() noexcept;
};

}  // namespace step5
