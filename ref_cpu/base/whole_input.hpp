// Input that is read whole, and how long it may be.
#pragma once

#include "ref_cpu/base/file.hpp"

namespace step5 {

enum class Content {
  plain,     ///< text or ids, of any length that the memory holds
  document,  ///< JSON for a parser, of at most limits::file_bytes
};

/// An InputError if the input is too long for its content, and so for input without end.
std::string read_whole(const Path& path, Content content);
std::string read_standard_input(Content content);

/// read_file(), for what will be parsed as JSON.
inline std::string read_document(const Path& path) { return read_whole(path, Content::document); }

}  // namespace step5
