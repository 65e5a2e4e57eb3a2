#include "tools/commands/commands.hpp"

namespace step5::commands {

Action convert(Command& /*command*/) {
  return [] { return exit_bad_input; };
}

}  // namespace step5::commands
