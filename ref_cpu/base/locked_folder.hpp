// A folder that one run writes to, and the journal in which it notes what it has finished.
#pragma once

#include <optional>
#include <set>

#include "ref_cpu/base/file.hpp"
#include "ref_cpu/base/json.hpp"

namespace step5 {

/// Holds a lock, so that two runs never share a folder.
class LockedFolder {
 public:
  /// Creates the folder if need be. `work` names what is done there, for messages.
  LockedFolder(Path path, std::string_view work);
  LockedFolder(const LockedFolder&) = delete;
  LockedFolder& operator=(const LockedFolder&) = delete;
  /// Removes a folder that it created and that is still empty.
  ~LockedFolder();

  const Path& path() const { return path_; }
  /// Makes the folder's entries survive a power cut.
  void sync() const;
  /// Writes a whole file, and syncs.
  void write(const Path& name, std::string_view text) const;
  void copy(const Path& name, const Path& from_folder) const;
  void remove(const Path& name) const;
  /// Removes what a killed process left of these files.
  void remove_scratch(const std::set<Path>& names) const;

  /// An InputError if the folder holds anything.
  void require_empty() const;
  /// An InputError if the name leads through a link, as in a download cache.
  void require_own(const Path& name) const;

 private:
  Path path_;
  bool created_ = false;
  Descriptor descriptor_;
};

struct JournalFormat {
  const char* name;
  int version;

  /// A journal with nothing in it yet. Save it with LockedFolder::write().
  OrderedJson blank() const { return {{"format", name}, {"version", version}}; }
  /// Empty if there is no such file. An InputError if it has another format or version.
  std::optional<Json> read(const Path& file) const;
};

}  // namespace step5
