// The folder in which `record` and `check` keep what they have finished. docs/large-runs.md gives
// the format.
#pragma once

#include <optional>

#include "ref_cpu/base/locked_folder.hpp"

namespace step5::resume {

/// All that the result depends on, by name. Progress made on other terms is refused.
using Terms = std::vector<std::pair<std::string, std::string>>;

class ProgressFolder {
 public:
  /// Creates and locks the folder. Refuses one that holds anything but progress on these terms.
  ProgressFolder(const Path& path, const std::string& command, Terms terms);

  /// What an earlier run saved last, if anything. It lives as long as this object.
  std::optional<JsonField> saved() const;

  /// Where to keep a file that the saved state relies on.
  Path file(const std::string& name) const;
  /// Replaces the state, durably. Of the files, only those in `kept` remain.
  void save(const OrderedJson& state, const std::set<Path>& kept = {}) const;
  /// Once the result is safe. The folder goes too.
  void remove() const;

 private:
  void require_same_terms() const;
  void remove_files_but(const std::set<Path>& kept) const;

  LockedFolder folder_;
  Terms terms_;
  Path journal_;
  Json saved_;
};

}  // namespace step5::resume
