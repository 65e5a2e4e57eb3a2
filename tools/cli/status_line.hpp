#pragma once

#include <string>

#include "ref_cpu/base/index.hpp"

namespace step5 {

/// Shows which of several items is being worked on, if standard error is a terminal.
class StatusLine {
 public:
  StatusLine() = default;
  StatusLine(const StatusLine&) = delete;
  StatusLine& operator=(const StatusLine&) = delete;
  ~StatusLine();

  void operator()(const std::string& item, Index done, Index total);

 private:
  bool shown_ = false;
};

}  // namespace step5
