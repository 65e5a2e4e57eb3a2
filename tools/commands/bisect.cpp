#include "conformance/certify/bisect/bisect.hpp"

#include "conformance/certify/bisect/shrinker.hpp"
#include "fixtures/fixtures.hpp"
#include "golden/token_file.hpp"
#include "ref_cpu/base/error.hpp"
#include "ref_cpu/base/scratch.hpp"
#include "ref_cpu/checkpoint/overlay.hpp"
#include "ref_cpu/checkpoint/parts.hpp"
#include "tools/cli/image_options.hpp"
#include "tools/cli/port_options.hpp"
#include "tools/cli/status_line.hpp"
#include "tools/commands/commands.hpp"

namespace step5::commands {
namespace {

constexpr Index bisected_tokens = 100;
constexpr Index schedule_budget = 48;

struct BisectArguments {
  PortOptions port;
  std::string model;
  std::string tokens;
  std::optional<Index> random_tokens;
  std::optional<Index> prefill;
  std::optional<Index> budget;
  std::string schedule;
  std::string weights;
  std::string json;
  ImageOptions image;
  bool mtp = false;
  bool offline = false;
};

std::vector<Token> prompt_of(const BisectArguments& arguments, const Model& model) {
  if (arguments.tokens.empty()) {
    const Index count = arguments.random_tokens.value_or(bisected_tokens);
    check_length(model.config, count, model.name);
    return random_tokens(model.config, seed_of(model), count);
  }
  if (arguments.random_tokens)
    throw InputError("expected at most one of --tokens and --random-tokens");
  return checked_tokens(model.config, read_prompt_file(arguments.tokens), arguments.tokens);
}

/// A port needs a folder, so a model that is generated on demand is written out.
Path checkpoint_of(const Model& model, const Path& parent, const StatusLine& status) {
  if (!model.name.starts_with("synth:")) return model.name;
  const std::string& config = synthetic_config(model);
  // Names can hold paths and settings, so the config's hash tells such models apart.
  Path folder = parent / fmt::format("model-{:08x}-seed{}",
                                     std::hash<std::string>()(config) & 0xFFFFFFFF, seed_of(model));
  write_synthetic(config, seed_of(model), folder, default_shard_bytes, std::cref(status));
  return folder;
}

certify::Job schedule_of(const BisectArguments& arguments, const Model& model) {
  if (arguments.mtp || !arguments.image.files.empty())
    throw InputError("--schedule goes with neither --mtp nor --image-rows");
  if (!arguments.tokens.empty() || arguments.random_tokens || arguments.prefill)
    throw InputError(
        "--schedule has its own tokens, expected no --tokens, --random-tokens or --prefill");
  certify::Job job = certify::read_job(arguments.schedule);
  if (job.steps.empty()) {
    throw InputError("{}: is a job of the kind \"{}\", expected schedule", arguments.schedule,
                     printable(job.kind));
  }
  const std::vector<TapId> taps = taps_of(model.config);
  for (certify::Sequence& sequence : job.sequences) {
    checked_tokens(model.config, std::vector<Index>(sequence.tokens.begin(), sequence.tokens.end()),
                   arguments.schedule);
    const auto numbered = [&](const std::set<TapId>& named) {
      std::set<TapId> found;
      for (const TapId id : taps) {
        if (named.contains(*parse_tap(id.name()))) found.insert(id);
      }
      if (found.size() == named.size()) return found;
      throw InputError("{}: wants taps that {} lacks, expected the job's model", arguments.schedule,
                       model.name);
    };
    sequence.taps = numbered(sequence.taps);
    sequence.whole = numbered(sequence.whole);
  }
  return job;
}

certify::Bisection run_port(const BisectArguments& arguments, const Model& model,
                            certify::BisectOptions options) {
  options.tokens = prompt_of(arguments, model);
  options.prefill = arguments.prefill;
  options.image_rows = arguments.image.rows(arguments.tokens);
  if (options.image_rows)
    placed(*options.image_rows, model.config, options.tokens);  // refuses a wrong number
  if (arguments.prefill > std::ssize(options.tokens)) {
    throw InputError("--prefill is {}, expected at most the {} tokens", *arguments.prefill,
                     options.tokens.size());
  }
  const std::optional<certify::Job> schedule =
      arguments.schedule.empty() ? std::nullopt : std::optional(schedule_of(arguments, model));
  options.budget = arguments.budget.value_or(schedule ? schedule_budget : options.budget);
  const StatusLine status;
  options.on_job = std::cref(status);

  const Path jobs =
      std::filesystem::weakly_canonical(std::filesystem::absolute(arguments.port.out)) / "jobs" /
      "";
  if (std::filesystem::weakly_canonical(arguments.weights).string().starts_with(jobs.string())) {
    throw InputError("{}: is among the jobs that this run replaces, expected another --out",
                     arguments.weights);
  }
  certify::Driver driver(arguments.port.words, arguments.port.out, arguments.port.time_limit());
  const ScratchFolder scratch;
  const std::string& kept = arguments.port.checkpoints;
  options.checkpoint = checkpoint_of(model, kept.empty() ? scratch.path() : Path(kept), status);
  certify::Bisection result = schedule ? shrink_schedule(driver, model, *schedule, options)
                                       : bisect_port(driver, model, options);
  write_file(driver.folder() / "bisect.json", bisection_json(result));
  return result;
}

Model model_to_bisect(const BisectArguments& arguments) {
  const Model text = open_model(arguments.model);
  const auto has_stages = [](const std::string& trace) { return TraceFiles(trace).has_stages(); };
  return arguments.mtp ||
                 (arguments.offline && std::ranges::any_of(arguments.port.words, has_stages))
             ? with_stages(text)
             : text;
}

ExitStatus run(const BisectArguments& arguments) {
  certify::BisectOptions options{.required = arguments.port.required(),
                                 .check = {.fail_fast = true, .coverage = false},
                                 .check_command = {"step5", "check", "--model", arguments.model}};
  if (options.required != Verdict::conformant) {
    options.check_command.insert(options.check_command.end(),
                                 {"--require", arguments.port.require});
  }
  if (!arguments.port.profile.empty()) options.check.profile = read_profile(arguments.port.profile);
  const Model model = options.check.profile.cut(model_to_bisect(arguments));
  options.weights = arguments.weights;
  const Model own = options.weights.empty() ? model : with_overlay(model, options.weights);
  const std::vector<std::string>& words = arguments.port.words;
  if (arguments.offline && !arguments.schedule.empty())
    throw InputError("expected at most one of --offline and --schedule");
  std::vector inputs{arguments.tokens, arguments.schedule, arguments.port.profile,
                     arguments.weights};
  inputs.insert(inputs.end(), words.begin(), words.end());
  ResultFile json(arguments.json, inputs);

  const certify::Bisection result = arguments.offline
                                        ? bisect_offline(own, {words.begin(), words.end()}, options)
                                        : run_port(arguments, model, options);
  json.write(bisection_json(result), bisection_text(result));
  const bool only_advised = arguments.offline && words.empty();
  return result.outcome == certify::Bisection::Outcome::passed || only_advised ? exit_passed
                                                                               : exit_failed;
}

}  // namespace

Action bisect(Command& command) {
  const auto o = std::make_shared<BisectArguments>();
  command.describe("Rerun a port with finer taps and shorter prompts, until one op is left",
                   "step5 bisect --model synth:mini -- python my_port.py");
  command.add_model(o->model);
  command.add("--tokens", o->tokens, "Token ids: JSON, text, .npy, or a trace").value("FILE");
  command.add("--random-tokens", o->random_tokens, 1, INT64_MAX,
              "Draw so many ids from the model's seed (default: 100)");
  command.add("--prefill", o->prefill, 0, INT64_MAX,
              "Tokens to prefill (default: all but a quarter, or the last 16)");
  o->image.declare(command);
  command.flag("--mtp", o->mtp, "Also ask for the stages of multi-token prediction");
  command.add("--schedule", o->schedule, "Shrink this job, of the kind schedule, while it fails")
      .value("JOB");
  command.add("--budget", o->budget, 1, INT32_MAX,
              "The most runs of the port (default: 16, or 48 for a schedule)");
  command.add("--weights", o->weights, "The port's own weights, as an overlay").value("DIR");
  command.add("--json", o->json, "Also write the result here; - for standard output").value("FILE");
  command.flag(
      "--offline", o->offline,
      "Run nothing: name the traces so far in place of COMMAND, and learn what to dump next");
  o->port.declare(command, "step5-bisect");
  return [o] { return run(*o); };
}

}  // namespace step5::commands
