#include "ref_cpu/base/folder.hpp"

#include <cerrno>
#include <cstring>

#include "ref_cpu/base/error.hpp"

namespace step5 {

bool make_folder(const Path& folder) {
  std::error_code error;
  const bool is_new = std::filesystem::create_directories(folder, error);
  if (error) fail_on_path(folder, "create the folder", error.value());
  return is_new;
}

void require_free_space(const Path& folder, Index bytes, std::string_view what) {
  const auto available = static_cast<Index>(std::filesystem::space(folder).available);
  if (available >= bytes) return;
  throw EnvironmentError("{}: has {} MB free, and {} needs {} MB", folder.string(),
                         available / 1'000'000, what, ceil_div(bytes, 1'000'000));
}

Path system_temporary_folder() {
  std::error_code error;
  Path folder = std::filesystem::temp_directory_path(error);
  if (!error) return folder;
  throw EnvironmentError("no folder for temporary files: {}; set TMPDIR to one", error.message());
}

void fail_on_path(const Path& path, std::string_view action, int error_number) {
  std::string message =
      fmt::format("{}: cannot {}: {}", path.string(), action, std::strerror(error_number));
  for (const int exhausted : {ENOSPC, EDQUOT, EFBIG, EIO, ENOMEM, EMFILE, ENFILE, EPIPE}) {
    if (error_number == exhausted) throw EnvironmentError("{}", message);
  }
  // A Hugging Face snapshot that was copied or mounted without its blobs.
  std::error_code is_no_link;
  const Path target = std::filesystem::read_symlink(path, is_no_link);
  if (error_number == ENOENT && !is_no_link) {
    message += fmt::format("; it is a broken link to {}", target.string());
  }
  throw InputError("{}", message);
}

}  // namespace step5
