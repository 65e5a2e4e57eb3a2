// A check that can stop between layers.
#pragma once

#include "conformance/check.hpp"
#include "conformance/resume/progress.hpp"

namespace step5::resume {

class Checking {
 public:
  /// With an empty `folder` no progress is kept.
  Checking(const Path& folder, const Model& model, const Trace& trace, CheckOptions options);

  /// For check(): it then goes on from the folder's progress, and adds to it.
  const CheckOptions& options() const { return options_; }
  /// A line that says where the check goes on. Empty if it starts anew.
  std::string notice() const;
  /// Once the report is safe.
  void remove_progress() const;

 private:
  CheckOptions options_;
  std::optional<ProgressFolder> folder_;
  std::shared_ptr<const CheckProgress> earlier_;
};

}  // namespace step5::resume
