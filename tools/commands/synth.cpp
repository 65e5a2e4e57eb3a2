#include <fmt/core.h>

#include "fixtures/fixtures.hpp"
#include "tools/commands/commands.hpp"

namespace step5::commands {

Action synth(Command& command) {
  struct Arguments {
    std::string fixture;
    std::string out;
    std::optional<Index> seed;
    std::optional<Index> shard_megabytes;
  };
  const auto options = std::make_shared<Arguments>();
  command.describe("Write a synthetic checkpoint in the release's layout",
                   "step5 synth mini --seed 1 --out mini");
  command.add("fixture", options->fixture, "mini, mini-bf16, long, wide, lean or full")
      .value("FIXTURE")
      .required();
  command.add("--out", options->out, "The folder to write").value("DIR").required();
  command.add("--seed", options->seed, 0, INT64_MAX, "The seed of the weights (default: 1)");
  command.add("--shard-mb", options->shard_megabytes, 1, 1 << 20,
              "Start a new shard past this many MiB (default: 5120)");
  command.add_threads();

  return [options] {
    const Seed seed = options->seed.value_or(default_seed);
    write_synthetic(fixture_config(options->fixture), seed, options->out,
                    options->shard_megabytes.value_or(default_shard_bytes >> 20) << 20);
    fmt::print("wrote synth:{}:{} to {}\n", options->fixture, seed, options->out);
    return exit_passed;
  };
}

}  // namespace step5::commands
