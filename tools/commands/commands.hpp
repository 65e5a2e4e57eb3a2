// The subcommands, a file each.
#pragma once

#include "tools/cli/command.hpp"

namespace step5::commands {

Action bench(Command& command);
Action check(Command& command);
Action conform(Command& command);
Action diff(Command& command);
Action matrix(Command& command);
Action record(Command& command);
Action synth(Command& command);

}  // namespace step5::commands
