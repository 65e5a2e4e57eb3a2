#include "golden/import/import.hpp"

#include <fmt/format.h>

#include "fixtures/fixtures.hpp"
#include "ref_cpu/base/error.hpp"
#include "tools/cli/bundled.hpp"
#include "tools/cli/status_line.hpp"
#include "tools/commands/commands.hpp"

namespace step5::commands {

namespace {

/// A folder of that name is likelier to be the engine's source than a map.
Path map_file(const Path& given) {
  if (given.has_parent_path() || given.has_extension() || std::filesystem::is_regular_file(given))
    return given;
  std::set<std::string> names;
  for (const auto& entry :
       std::filesystem::directory_iterator(bundled_path("golden/import/maps"))) {
    if (entry.path().stem() == given) return entry.path();
    names.insert(entry.path().stem());
  }
  throw InputError("{}: no such file, expected a map's file or one of {}",
                   printable(given.string()), fmt::join(names, ", "));
}

}  // namespace

Action import_dump(Command& command) {
  struct Arguments {
    std::string dump;
    std::string map;
    std::string model;
    std::string out;
    std::string tokens;
  };
  const auto o = std::make_shared<Arguments>();
  command.describe("Turn an engine's own dump into a trace, by a map file",
                   "step5 import dump --map map.json --model synth:mini --out port.safetensors");
  command
      .add("dump", o->dump,
           "A folder of safetensors, torch.save, .npy or raw files, or one such file")
      .value("DUMP")
      .required();
  command.add("--map", o->map, "Says where each tap is: a file, or a ready map such as vllm")
      .value("FILE")
      .required();
  command.add("--model", o->model, "A model or its config.json, for the taps' shapes")
      .value("MODEL")
      .required();
  command.add("--out", o->out, "The trace to write").value("TRACE").required();
  command.add("--tokens", o->tokens, "The input ids, in place of the map's").value("FILE");

  return [o] {
    const StatusLine status;
    const Config config = open_config(o->model);
    const Imported imported =
        import_trace(config.parts.stages.empty() ? config : with_stages(config),
                     {o->dump, map_file(o->map), o->out, o->tokens, std::cref(status)});
    for (const std::string& warning : imported.warnings) warn(warning);
    print_out("wrote {} taps over {} tokens to {}\n", imported.taps.size(), imported.tokens,
              o->out);
    return exit_passed;
  };
}

}  // namespace step5::commands
