// The subcommands, a file each.
#pragma once

#include "tools/cli/command.hpp"

namespace step5::commands {

Action bench(Command& command);
Action check(Command& command);
Action check_weights(Command& command);
Action conform(Command& command);
Action diff(Command& command);
Action matrix(Command& command);
Action merge(Command& command);
Action record(Command& command);
Action synth(Command& command);

Action import_dump(Command& command);
Action vectors(Command& command);
Action check_op(Command& command);

Action inspect(Command& command);
Action convert(Command& command);

Action certify(Command& command);
Action bisect(Command& command);
Action serve(Command& command);

Action tokenize(Command& command);
Action frame(Command& command);
Action parse(Command& command);
Action tile(Command& command);
Action generate(Command& command);
Action text_cases(Command& command);
Action check_text(Command& command);

}  // namespace step5::commands
