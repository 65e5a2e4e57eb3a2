#include <fmt/format.h>

#include "fixtures/custom_config.hpp"
#include "fixtures/fixtures.hpp"
#include "tools/cli/status_line.hpp"
#include "tools/commands/commands.hpp"

namespace step5::commands {
namespace {

/// Options that take lists are cut at commas, and so are the lists in their values.
std::vector<std::string> rejoined_settings(const std::vector<std::string>& pieces) {
  std::vector<std::string> settings;
  for (const std::string& piece : pieces) {
    if (settings.empty() || piece.find('=') != piece.npos) {
      settings.push_back(piece);
    } else {
      settings.back() += "," + piece;
    }
  }
  return settings;
}

}  // namespace

Action synth(Command& command) {
  struct Arguments {
    std::string fixture;
    std::string out;
    std::vector<std::string> settings;
    std::optional<Index> seed;
    std::optional<Index> shard_megabytes;
  };
  const auto options = std::make_shared<Arguments>();
  command.describe("Write a synthetic checkpoint in the release's layout",
                   "step5 synth mini --seed 1 --set head_dim=128 --out mini");
  command
      .add("fixture", options->fixture,
           "mini, mini-bf16, mini-256, mini-mtp, mini-vision, long, wide, lean, lean-vision, full, "
           "or a config's .json file")
      .value("FIXTURE")
      .required();
  command.add("--out", options->out, "The folder to write").value("DIR").required();
  command.add("--set", options->settings, "Change a key of the config; may be repeated")
      .value("KEY=VALUE");
  command.add("--seed", options->seed, 0, INT64_MAX, "The seed of the weights (default: 1)");
  command.add("--shard-mb", options->shard_megabytes, 1, 1 << 20,
              "Start a new shard past this many MiB (default: 5120)");
  command.add_threads();

  return [options] {
    const Seed seed = options->seed.value_or(default_seed);
    const std::vector<std::string> settings = rejoined_settings(options->settings);
    const CustomConfig config =
        customize_config(source_config(options->fixture), settings, options->fixture);
    const StatusLine status;
    write_synthetic(config.text, seed, options->out,
                    options->shard_megabytes.value_or(default_shard_bytes >> 20) << 20,
                    std::cref(status));
    if (!config.followers.empty())
      print_out("changed to agree: {}\n", fmt::join(config.followers, ", "));
    print_out("wrote synth:{}:{}{}{} to {}\n", options->fixture, seed, settings.empty() ? "" : ":",
              fmt::join(settings, ":"), options->out);
    return exit_passed;
  };
}

}  // namespace step5::commands
