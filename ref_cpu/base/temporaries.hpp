// The temporary files and folders that exist now, so that a program that a signal ends can remove
// them. AtomicFile and ScratchFolder list theirs here.
#pragma once

#include <functional>

#include "ref_cpu/base/file.hpp"

namespace step5 {

/// Lists the path that `create` returns. No signal is handled between the two.
void create_temporary(const std::function<Path()>& create);
/// For a path that has been renamed or removed.
void forget_temporary(const Path& path) noexcept;

/// Safe in a signal handler, which must then end the program: the list stays locked.
void remove_temporaries() noexcept;

}  // namespace step5
