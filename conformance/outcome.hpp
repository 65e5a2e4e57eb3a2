#pragma once

#include <string>

namespace step5 {

/// One line of the table that `conform` prints.
struct Outcome {
  enum class Status { passed, failed, skipped };

  std::string check;    ///< such as "vendor dot16"
  std::string subject;  ///< what was checked, such as a back end
  Status status = Status::failed;
  std::string detail;  ///< the figures, or the reason for a skip

  static Status passed_if(bool holds) { return holds ? Status::passed : Status::failed; }
};

}  // namespace step5
