// The files that go along with the weights.
#pragma once

#include <set>

#include "golden/converter/source.hpp"
#include "ref_cpu/base/locked_folder.hpp"

namespace step5::converter {

/// What a source's folder holds besides its config, its index and the shards that the index lists.
struct Companions {
  std::set<Path> files;  ///< relative to the folder
  Index bytes = 0;
  std::vector<std::string> left_out;  ///< hidden folders, links to folders, and special files
};

Companions companions_of(const Source& source, const Path& output);

}  // namespace step5::converter
