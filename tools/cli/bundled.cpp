#include "tools/cli/bundled.hpp"

namespace step5 {

Path bundled_path(const Path& relative) {
  namespace fs = std::filesystem;
  const Path program_folder = fs::read_symlink("/proc/self/exe").parent_path();
  const Path installed = (program_folder / STEP5_DATA_FROM_PROGRAM).lexically_normal();
  if (fs::is_directory(installed)) return installed / relative;
  for (const Path& source : {program_folder.parent_path(), Path(STEP5_SOURCE_DIR)}) {
    std::error_code unreadable;  // the builder's folder may be closed to this user
    if (fs::exists(source / relative, unreadable)) return source / relative;
  }
  return installed / relative;
}

}  // namespace step5
