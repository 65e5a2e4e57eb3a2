#include "conformance/check.hpp"

#include "conformance/backends.hpp"
#include "conformance/resume/checking.hpp"
#include "fixtures/fixtures.hpp"
#include "ref_cpu/base/error.hpp"
#include "ref_cpu/checkpoint/overlay.hpp"
#include "ref_cpu/checkpoint/shards.hpp"
#include "tools/cli/device_options.hpp"
#include "tools/cli/lists.hpp"
#include "tools/cli/reports.hpp"
#include "tools/cli/status_line.hpp"
#include "tools/commands/commands.hpp"

namespace step5::commands {
namespace {

struct CheckArguments {
  std::string model;
  std::string trace;
  std::string layers;
  std::string shard;
  std::string profile;
  std::string weights;
  std::string draft;
  std::string resume;
  std::string backend = "cpu";
  std::string vram;
  std::optional<Index> sample;
  bool memory_report = false;
  bool list_weights = false;
  bool trust_weights = false;
  bool no_gaps = false;
  bool fail_fast = false;
  bool drift = false;
  ReportOptions report;
};

Model model_to_check(const CheckArguments& options) {
  const auto part_of = [&](const Model& whole, const TraceFiles& files) {
    const Model part = part_for(whole, files);
    return options.weights.empty() ? part : with_overlay(part, options.weights);
  };
  if (!is_bare_config(options.model)) {
    const bool is_folder = std::filesystem::is_directory(options.model);
    const Model partial =
        is_folder ? open_partial_checkpoint(options.model) : open_model(options.model);
    const TraceFiles files(options.trace);
    const bool needs_every_layer =
        options.shard.empty() && options.layers.empty() && !files.has_tile();
    return part_of(is_folder && needs_every_layer ? open_model(options.model) : partial, files);
  }
  if (!options.weights.empty() || options.list_weights) {
    const Model bare = overlay_on_config(options.model, "");
    return part_of(bare, TraceFiles(options.trace));
  }
  if (std::filesystem::is_directory(options.model)) return open_model(options.model);
  throw InputError(
      "{}: is a file, expected a checkpoint folder, synth:FIXTURE[:SEED], or a config.json with "
      "--weights",
      options.model);
}

ExitStatus list_weights(const std::vector<NeededWeight>& weights) {
  bool has_open_stack = false;
  for (const NeededWeight& weight : weights) {
    print_out("{}\n", weight.name());
    has_open_stack |= !weight.expert && weight.tensor.find("moe.") != std::string::npos &&
                      weight.tensor.ends_with("_proj.weight");
  }
  if (has_open_stack) {
    warn(
        "a stack is listed whole: to learn its experts, add router_ids to the trace, or give the "
        "other weights and ask again");
  }
  return exit_passed;
}

/// The replay takes an InputError for a fault of the trace. So what only this back end refuses must
/// not be one, or the verdict would depend on the back end.
Evaluator evaluator_named(const std::string& name) {
  const Backend backend = backend_named(name);
  if (backend < Backend::cuda) return make_evaluator(backend);
  return [device = make_evaluator(backend), name](const Op& op, const Inputs& inputs) {
    try {
      return device(op, inputs);
    } catch (const InputError& error) {
      make_evaluator(Backend::cpu)(op, inputs);
      throw EnvironmentError("--backend {} cannot replay this trace, and cpu can: {}", name,
                             error.what());
    }
  };
}

std::shared_ptr<fp32::Machine> machine_for(const CheckArguments& options) {
  if (backend_named(options.backend) < Backend::cuda) {
    if (options.vram.empty() && !options.memory_report) return nullptr;
    throw InputError("--vram and --memory-report need --backend cuda");
  }
  return make_machine(backend_named(options.backend),
                      options.vram.empty() ? 0 : parse_device_bytes(options.vram));
}

/// The drift takes two more runs of the whole model, which can be far more than the check.
bool is_drift_cheap(const Model& model, const Trace& trace) {
  constexpr Index most_residual_values = Index{1} << 24;
  return std::ssize(model.layers) * std::ssize(trace.tokens()) * model.config.hidden <=
         most_residual_values;
}

void announce_if_long(double seconds, const CheckArguments& options) {
  constexpr double long_seconds = 20;
  if (seconds < long_seconds) return;
  const bool is_in_minutes = seconds >= 120;
  const bool could_be_quicker =
      is_in_minutes && !options.sample && backend_named(options.backend) < Backend::cuda;
  write_error(
      fmt::format("This check will take about {:.0f} {}.{}\n",
                  is_in_minutes ? seconds / 60 : 10 * std::round(seconds / 10),
                  is_in_minutes ? "minutes" : "seconds",
                  could_be_quicker ? " --backend cuda or --sample N would be quicker." : ""));
}

/// A trace of sampled rows has every key, and few of the values that the keys were made from.
void warn_of_long_gaps(const Trace& trace, const std::optional<Positions>& layers) {
  constexpr Index long_gap = 2048;
  const auto rows_of = [&](TapId id) {
    return trace.find(id) != nullptr ? std::ssize(trace.find(id)->positions()) : 0;
  };
  for (const auto& [id, tap] : trace.taps()) {
    if (id.tap != Tap::k_rope || id.layer == 0 || id.mtp()) continue;
    if (layers && !std::ranges::binary_search(*layers, id.layer)) continue;
    const Index lacking = rows_of(id) - std::max({rows_of({id.layer, Tap::k_proj}),
                                                  rows_of({id.layer, Tap::attn_norm}),
                                                  rows_of({id.layer - 1, Tap::out})});
    if (lacking < long_gap) continue;
    warn(
        fmt::format("{} rows of {} lack their inputs, so the model will be run over them; "
                    "--no-gaps leaves such rows out",
                    lacking, tap.name()));
    return;
  }
}

Report check_with_progress(const Model& model, const Trace& trace, CheckOptions settings) {
  StatusLine progress;
  settings.on_tap = std::ref(progress);
  return step5::check(model, trace, settings);
}

/// The draft is for a person to review, so it has no say in this run's verdict.
void write_draft(const Model& model, const Trace& trace, CheckOptions settings, AtomicFile& file,
                 const std::string& path) {
  settings.profile = draft_profile(model, trace, settings);
  file.commit(profile_text(settings.profile));
  settings.coverage = settings.drift = false;
  const Report report = check_with_progress(model, trace, settings);
  write_error(fmt::format("Drafted {}. With it the verdict would be {}{}.\n", path,
                          name_of(report.verdict),
                          report.first() != nullptr ? ", at " + report.first()->tap : ""));
}

/// Gives each shard's files their own names.
Shard take_shard(CheckArguments& options) {
  const Shard shard = parse_shard(options.shard);
  if (options.drift || !options.draft.empty()) {
    throw InputError(
        "--shard goes with neither --drift nor --draft-profile, which need every layer");
  }
  constexpr std::string_view mark = "{shard}";
  if (options.shard == "auto" && options.report.json.find(mark) == std::string::npos) {
    throw InputError("--shard auto needs --json with {} in the file's name", mark);
  }
  for (std::string* path : {&options.report.json, &options.report.junit, &options.report.html,
                            &options.weights, &options.resume}) {
    if (const auto at = path->find(mark); at != path->npos)
      path->replace(at, mark.size(), std::to_string(shard.index));
  }
  return shard;
}

ExitStatus run(CheckArguments options) {
  CheckOptions settings{.fills_gaps = !options.no_gaps,
                        .fail_fast = options.fail_fast,
                        .sample = options.sample,
                        .trusts_weights = options.trust_weights};
  if (!options.shard.empty()) settings.shard = take_shard(options);
  if (!options.profile.empty()) settings.profile = read_profile(options.profile);
  const Model model = settings.profile.cut(model_to_check(options));
  const Trace trace(options.trace, model.config);
  settings.drift = options.drift || (!options.report.html.empty() && !settings.shard &&
                                     !settings.sample && is_drift_cheap(model, trace));
  if (!options.layers.empty()) {
    const Positions all = layers_of(model.config);
    settings.layers = parse_list(options.layers, std::ssize(all), "--layers");
    for (Index& layer : *settings.layers) layer = all[layer];
  }
  if (options.list_weights) return list_weights(weights_needed(model, trace, settings));

  const std::vector inputs{options.trace, options.profile, options.weights, options.model};
  ReportOutputs outputs(options.report, inputs);
  std::optional<AtomicFile> draft;
  if (!options.draft.empty()) {
    for (const std::string& input : inputs) refuse_to_overwrite(options.draft, input);
    draft.emplace(options.draft);
  }

  settings.evaluator = evaluator_named(options.backend);
  settings.machine = machine_for(options);
  const resume::Checking checking(options.resume, model, trace, settings);
  write_error(checking.notice());
  if (settings.fills_gaps) warn_of_long_gaps(trace, settings.layers);
  announce_if_long(estimated_seconds(model, trace, checking.options()), options);

  const ExitStatus status = outputs.deliver(check_with_progress(model, trace, checking.options()));
  if (draft) write_draft(model, trace, settings, *draft, options.draft);
  if (options.memory_report) {
    write_error(fmt::format("device: {} MiB at most for the reruns\n",
                            cuda::peak_device_bytes(*settings.machine) >> 20));
  }
  checking.remove_progress();
  // A launcher stops every rank when one of them fails, so the verdict is left to `merge`.
  return options.shard == "auto" ? exit_passed : status;
}

}  // namespace

Action check(Command& command) {
  const auto o = std::make_shared<CheckArguments>();
  command.describe("Judge a port's trace, and name the op, the token and the cause",
                   "step5 check --model synth:mini port.safetensors --html report.html");
  command.add_model(o->model);
  command.add("trace", o->trace, "A safetensors file, or a folder of them")
      .value("TRACE")
      .required();
  o->report.add_to(command);
  command.add("--layers", o->layers, "Judge only these layers, such as 0,3-5").value("LIST");
  command.add("--profile", o->profile, "The port's declared choices of precision").value("FILE");
  command.add("--draft-profile", o->draft, "Write the profile that the trace suggests")
      .value("FILE");
  command
      .add("--weights", o->weights,
           "The port's dequantised weights; MODEL may then be a config.json")
      .value("DIR");
  command.flag("--trust-weights", o->trust_weights,
               "Only warn of weights that quantising cannot explain");
  command.flag("--list-weights", o->list_weights,
               "Print the tensors that the check needs, and stop");
  command.add("--shard", o->shard, "Judge one share of the layers, for `merge`: I/N, or auto")
      .value("SHARE");
  command.add("--resume", o->resume, "Keep finished layers here, and go on from those that are")
      .value("DIR");
  command.add("--backend", o->backend, "Where to compute: scalar, cpu (default) or cuda")
      .value("NAME");
  command
      .add("--vram", o->vram, "With cuda: the device memory to use, such as 23GiB (default: all)")
      .value("SIZE");
  command.flag("--memory-report", o->memory_report, "With cuda: print the memory used");
  command.add("--sample", o->sample, 1, INT32_MAX, "Judge only this many rows of each layer");
  command.flag("--no-gaps", o->no_gaps, "Judge only rows whose inputs are in the trace");
  command.flag("--fail-fast", o->fail_fast, "Stop at the first tap that is wrong");
  command.flag("--drift", o->drift,
               "Also measure each layer's own and inherited error, as --html does");
  command.add_threads();
  return [o] { return run(*o); };
}

}  // namespace step5::commands
