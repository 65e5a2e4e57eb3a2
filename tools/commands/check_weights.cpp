#include "conformance/weights/conversion.hpp"
#include "fixtures/fixtures.hpp"
#include "ref_cpu/base/json.hpp"
#include "ref_cpu/checkpoint/overlay.hpp"
#include "tools/cli/status_line.hpp"
#include "tools/commands/commands.hpp"

namespace step5::commands {
namespace {

struct CheckWeightsArguments {
  std::string model;
  std::string weights;
  std::string profile;
  std::string json;
  bool verbose = false;
};

ExitStatus run_check_weights(const CheckWeightsArguments& arguments) {
  ResultFile json(arguments.json, {arguments.weights, arguments.profile});
  const Profile profile = arguments.profile.empty() ? Profile() : read_profile(arguments.profile);
  const Model port = with_overlay(open_model(arguments.model), arguments.weights);
  for (const std::string& warning : overlay_of(port)->warnings()) warn(warning);

  const std::vector<NeededWeight> all = every_weight(port);
  Conversion conversion{.missing = not_given(port, all)};
  {
    const StatusLine status;
    status("comparing " + arguments.weights);
    conversion.errors = judge_conversion(port, all, profile);
  }
  if (conversion.errors.empty()) {
    throw InputError("{}: has no tensor that the model reads, expected at least one",
                     arguments.weights);
  }
  json.write(json_report(conversion), terminal_report(conversion, arguments.verbose));
  return conversion.passed() ? exit_passed : exit_failed;
}

}  // namespace

Action check_weights(Command& command) {
  const auto o = std::make_shared<CheckWeightsArguments>();
  command.describe("Judge a port's converted weights against the model's",
                   "step5 check-weights --model synth:mini dump/");
  command.add_model(o->model);
  command
      .add("weights", o->weights, "The port's dequantised weights: a safetensors file, or a folder")
      .value("WEIGHTS")
      .required();
  command.add("--profile", o->profile, "May accept norms or the router's bias in BF16")
      .value("FILE");
  command.add("--json", o->json, "Write every tensor's result as JSON; - for standard output")
      .value("FILE");
  command.flag("-v,--verbose", o->verbose,
               "Print every tensor that fails, and not one for each cause");
  command.add_threads();
  return [o] { return run_check_weights(*o); };
}

}  // namespace step5::commands
