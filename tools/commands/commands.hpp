// The subcommands, a file each.
#pragma once

#include "tools/cli/command.hpp"

namespace step5::commands {

Action check(Command& command);
Action record(Command& command);
Action synth(Command& command);

}  // namespace step5::commands
