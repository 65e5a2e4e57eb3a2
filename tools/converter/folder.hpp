// The folder that a conversion writes to, and the files that go along with the weights.
#pragma once

#include <set>

#include "tools/converter/source.hpp"

namespace step5::converter {

/// Holds a lock, so that two conversions never share a folder.
class OutputFolder {
 public:
  /// Creates the folder if need be. `work` names what is done there, for messages.
  explicit OutputFolder(Path path, std::string_view work = "conversion");
  OutputFolder(const OutputFolder&) = delete;
  OutputFolder& operator=(const OutputFolder&) = delete;
  /// Removes a folder that it created and that is still empty.
  ~OutputFolder();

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
  /// An EnvironmentError if less is free.
  void require_space(Index bytes) const;

 private:
  Path path_;
  bool created_ = false;
  Descriptor descriptor_;
};

/// What a source's folder holds besides its config, its index and the shards that the index lists.
struct Companions {
  std::set<Path> files;  ///< relative to the folder
  Index bytes = 0;
  std::vector<std::string> left_out;  ///< hidden folders, links to folders, and special files
};

Companions companions_of(const Source& source, const Path& output);

}  // namespace step5::converter
