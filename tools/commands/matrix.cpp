#include "conformance/suites/matrix.hpp"

#include <fmt/core.h>

#include "fixtures/fixtures.hpp"
#include "ref_cpu/base/error.hpp"
#include "ref_cpu/checkpoint/parts.hpp"
#include "tools/cli/status_line.hpp"
#include "tools/commands/commands.hpp"

namespace step5::commands {
namespace {

struct MatrixArguments {
  std::string fixture = "mini";
  std::string model;
  std::optional<Index> tokens;
  std::optional<Index> seed;
  std::optional<Index> correct_runs;
  std::vector<std::string> faults;
  bool mtp = false;
  std::optional<Index> tile;
};

Model model_for(const MatrixArguments& options, Seed seed) {
  if (options.mtp && options.tile) throw InputError("expected at most one of --mtp and --tile");
  const Model text =
      options.model.empty() ? fixture_model(options.fixture, seed) : open_model(options.model);
  return options.tile  ? tower_of(text, *options.tile, "--tile")
         : options.mtp ? with_stages(text)
                       : text;
}

bool is_of_part(const Fault& fault, const MatrixArguments& options) {
  return fault.id.starts_with("mtp-") == options.mtp &&
         fault.id.starts_with("vision-") == options.tile.has_value();
}

std::string cell(const Sighting& sighting, bool is_right) {
  if (!sighting.first) return "**missed**";
  const Finding& first = *sighting.first;
  return fmt::format("{}{} at `{}`, {}", is_right ? "" : "**misplaced:** ", name_of(first.verdict),
                     first.tap,
                     first.causes.empty() ? fmt::format("position {}", first.positions.front())
                                          : fmt::format("`{}`", first.causes.front()->id));
}

ExitStatus seed_faults(const MatrixArguments& options, Seed seed, Index tokens) {
  const Model model = model_for(options, seed);
  const port::Style style = port::random_style(seed);
  const StatusLine status;
  status("running the correct port");
  const Trial trial(model, tokens, style, seed);
  std::vector<const Fault*> faults;
  for (const std::string& id : options.faults) faults.push_back(&fault_named(id));
  for (const Fault& fault : catalogue()) {
    if (options.faults.empty() && is_of_part(fault, options)) faults.push_back(&fault);
  }

  print_out("{}, {} tokens; {}\n\n", model.name, trial.graph().tokens(), style.describe());
  print_out("| Fault | With all taps | With layer outputs only |\n|---|---|---|\n");
  Index seeded = 0;
  Index pinpointed = 0;
  Index wrong = 0;
  Index placed = 0;
  const auto show = [&](const Detection& row) {
    if (!row.tap)
      return print_out("| {} | skipped: it changes nothing in this run | |\n", row.name);
    const bool is_wrong = row.fault != nullptr && row.fault->verdict == Verdict::wrong;
    seeded += 1;
    pinpointed += row.is_pinpointed() ? 1 : 0;
    wrong += is_wrong ? 1 : 0;
    placed += is_wrong && row.is_in_right_layer() ? 1 : 0;
    print_out("| {} | {} | {} |\n", row.name, cell(row.with_all_taps, row.is_pinpointed()),
              cell(row.with_layer_outputs, row.is_in_right_layer()));
  };
  const DetectionMatrix matrix(trial);
  for (Index i = 0; i < std::ssize(faults); ++i) {
    status(std::string(faults[i]->id), i, std::ssize(faults));
    show(matrix.seed(*faults[i]));
  }
  if (options.faults.empty() && !options.mtp && !options.tile) {
    for (const port::LocalFault& fault : port::local_faults(trial.graph()))
      show(matrix.seed(fault));
  }
  print_out(
      "\nWith all taps, {} of {} faults were pinpointed. With layer outputs only, {} of {} `wrong` "
      "faults were placed in the right layer.\n",
      pinpointed, seeded, placed, wrong);
  return seeded > 0 && pinpointed == seeded ? exit_passed : exit_failed;
}

ExitStatus try_correct_ports(const MatrixArguments& options, Seed first_seed, Index tokens) {
  const StatusLine status;
  Index alarms = 0;
  Index expert_flips = 0;
  Index region_flips = 0;
  for (Seed seed = first_seed; seed - first_seed < static_cast<Seed>(*options.correct_runs);
       ++seed) {
    status("correct ports", static_cast<Index>(seed - first_seed), *options.correct_runs);
    const CorrectRun run = try_correct_port(model_for(options, seed), tokens, seed);
    print_out("{}: {}\n{}", run.description, name_of(run.worst), run.alarm);
    alarms += run.alarm.empty() ? 0 : 1;
    expert_flips += run.expert_flips;
    region_flips += run.region_flips;
  }
  print_out(
      "\n{} false alarms in {} correct runs, which held {} flipped experts and {} flipped "
      "regions.\n",
      alarms, *options.correct_runs, expert_flips, region_flips);
  return alarms == 0 ? exit_passed : exit_failed;
}

}  // namespace

Action matrix(Command& command) {
  const auto o = std::make_shared<MatrixArguments>();
  command.describe("Measure the checker: seed each known fault into a simulated port",
                   "step5 matrix --fault router-scale-twice");
  command.add("--fixture", o->fixture, "The model (default: mini)").value("FIXTURE");
  command.add("--model", o->model, "A fixed model, in place of a fixture drawn from the seed")
      .value("MODEL");
  command.add("--tokens", o->tokens, 16, 1 << 20, "The sequence's length (default: 100)");
  command.add("--seed", o->seed, 0, INT64_MAX, "Draws the weights, tokens and port (default: 1)");
  command.flag("--mtp", o->mtp, "Measure the prediction stages, as of --fixture mini-mtp");
  command.add("--tile", o->tile, 1, INT32_MAX,
              "Measure the tower, on a tile with a side of so many pixels");
  command.add("--fault", o->faults, "Seed only these faults").value("ID");
  command.add("--correct-runs", o->correct_runs, 1, INT32_MAX,
              "Seed no fault: count false alarms over this many seeds");
  command.add_threads();
  return [o] {
    return (o->correct_runs ? try_correct_ports : seed_faults)(*o, o->seed.value_or(default_seed),
                                                               o->tokens.value_or(100));
  };
}

}  // namespace step5::commands
