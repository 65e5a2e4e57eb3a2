#pragma once

#include <string>
#include <vector>

#include "ref_cpu/base/file.hpp"

namespace step5::bench {

/// As in a shell.
constexpr int not_started = 127;

/// Sends both of a program's outputs to a file. Returns its exit status, or −1 if a signal ended
/// it.
int run_to_file(std::vector<std::string> arguments, const Path& output);

}  // namespace step5::bench
