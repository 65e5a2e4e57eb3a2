// Files that come with the program.
#pragma once

#include "ref_cpu/base/file.hpp"

namespace step5 {

/// Finds what lies at `relative` in the source tree. An installed program looks in its own data
/// folder, wherever that has been moved; a built one in the source tree. It may not exist.
Path bundled_path(const Path& relative);

}  // namespace step5
