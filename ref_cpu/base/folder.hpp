// Folders to write in. Errors name the folder, and blame the machine where it is at fault.
#pragma once

#include "ref_cpu/base/file.hpp"

namespace step5 {

/// Makes the folder and its parents. False if it was there already.
bool make_folder(const Path& folder);

/// An EnvironmentError unless the folder has room for `what`, such as "the checkpoint".
void require_free_space(const Path& folder, Index bytes, std::string_view what);

/// $TMPDIR, or /tmp.
Path system_temporary_folder();

/// Throws for a failed system call: an EnvironmentError if a resource is exhausted or failing, and
/// otherwise an InputError.
[[noreturn]] void fail_on_path(const Path& path, std::string_view action, int error_number);

}  // namespace step5
