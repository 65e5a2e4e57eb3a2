#include "golden/converter/inspect.hpp"

#include <fmt/core.h>

#include "ref_cpu/checkpoint/shards.hpp"
#include "tools/commands/commands.hpp"

namespace step5::commands {

Action inspect(Command& command) {
  const auto folder = std::make_shared<std::string>();
  const auto json = std::make_shared<std::string>();
  command.describe(
      "Say what a checkpoint holds, what it lacks, and where it contradicts its config",
      "step5 inspect Step-5-Preview-FP8 --json inspection.json");
  command.add("folder", *folder, "A checkpoint folder, whole or not, or a config.json by itself")
      .value("DIR")
      .required();
  command.add("--json", *json, "Write every finding as JSON; - for standard output").value("FILE");

  return [folder, json] {
    const Path path = *folder;
    const converter::Inspection found = converter::inspect(path);
    std::vector<std::string> inputs{path, path / config_file_name, path / index_file_name};
    for (const auto& shard : found.shards) inputs.push_back(path / shard.name);
    ResultFile(*json, inputs).write(json_report(found), terminal_report(found));
    return found.is_usable() ? exit_passed : exit_failed;
  };
}

}  // namespace step5::commands
