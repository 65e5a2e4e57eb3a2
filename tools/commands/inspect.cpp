#include "tools/commands/commands.hpp"

namespace step5::commands {

Action inspect(Command& /*command*/) {
  return [] { return exit_bad_input; };
}

}  // namespace step5::commands
