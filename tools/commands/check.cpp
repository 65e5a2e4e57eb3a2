#include "conformance/check.hpp"

#include <list>

#include "fixtures/fixtures.hpp"
#include "ref_cpu/base/error.hpp"
#include "ref_cpu/checkpoint/overlay.hpp"
#include "tools/cli/lists.hpp"
#include "tools/commands/commands.hpp"

namespace step5::commands {
namespace {

struct CheckArguments {
  std::string model;
  std::string trace;
  std::string require = "conformant";
  std::string layers;
  std::string profile;
  std::string weights;
  std::string draft;
  std::string json;
  std::string junit;
  std::string html;
  bool list_weights = false;
  bool no_gaps = false;
  bool fail_fast = false;
  bool drift = false;
  bool verbose = false;
};

Verdict required_verdict(const std::string& name) {
  for (const Verdict verdict : {Verdict::exact, Verdict::conformant, Verdict::approximate}) {
    if (name_of(verdict) == name) return verdict;
  }
  throw InputError("--require is \"{}\", expected exact, conformant or approximate", name);
}

/// A report file, opened before the work starts so that a bad path costs no run.
struct Output {
  Output(const Path& path, std::string (*format)(const Report&, Verdict))
      : file(path), render(format) {}

  AtomicFile file;
  std::string (*render)(const Report&, Verdict);
};

Model model_to_check(const CheckArguments& options) {
  if (!is_bare_config(options.model)) {
    const Model model = open_model(options.model);
    return options.weights.empty() ? model : with_overlay(model, options.weights);
  }
  if (!options.weights.empty() || options.list_weights)
    return overlay_on_config(options.model, options.weights);
  if (std::filesystem::is_directory(options.model)) return open_model(options.model);
  throw InputError(
      "{}: is a file, expected a checkpoint folder, synth:FIXTURE[:SEED], or a config.json with "
      "--weights",
      options.model);
}

ExitStatus list_weights(const std::vector<NeededWeight>& weights) {
  bool has_open_stack = false;
  for (const NeededWeight& weight : weights) {
    fmt::print("{}\n", weight.name());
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

/// The draft is for a person to review, so it has no say in this run's verdict.
void write_draft(const Model& model, const Trace& trace, CheckOptions settings, AtomicFile& file,
                 const std::string& path) {
  settings.profile = draft_profile(model, trace, settings);
  file.commit(profile_text(settings.profile));
  settings.coverage = settings.drift = false;
  const Report report = step5::check(model, trace, settings);
  fmt::print(stderr, "Drafted {}, with {} declarations. With it the verdict would be {}{}.\n", path,
             declarations(settings.profile).size(), name_of(report.verdict),
             report.first() != nullptr ? ", at " + report.first()->tap : "");
}

ExitStatus run(const CheckArguments& options) {
  const Verdict required = required_verdict(options.require);
  const Model model = model_to_check(options);
  const Trace trace(options.trace, model.config);
  CheckOptions settings{.fills_gaps = !options.no_gaps,
                        .fail_fast = options.fail_fast,
                        .drift = options.drift || !options.html.empty()};
  if (!options.layers.empty()) {
    settings.layers = parse_list(options.layers, std::ssize(model.layers), "--layers");
  }

  if (!options.profile.empty()) settings.profile = read_profile(options.profile);
  if (options.list_weights) return list_weights(weights_needed(model, trace, settings));

  for (const std::string& output : {options.json, options.junit, options.html, options.draft}) {
    for (const std::string& input :
         {options.trace, options.profile, options.weights, options.model}) {
      if (!output.empty() && !input.empty()) refuse_to_overwrite(output, input);
    }
  }
  std::optional<AtomicFile> draft;
  if (!options.draft.empty()) draft.emplace(options.draft);
  std::list<Output> outputs;
  for (const auto& [path, format] :
       {std::pair(options.json, &json_report), std::pair(options.junit, &junit_report),
        std::pair(options.html, &html_report)}) {
    if (path.empty() || path == "-") continue;

    outputs.emplace_back(path, format);
  }

  const Report report = step5::check(model, trace, settings);
  for (Output& output : outputs) output.file.commit(output.render(report, required));
  for (const std::string& warning : report.warnings) warn(warning);
  fmt::print("{}", options.json == "-" ? json_report(report, required)
                                       : terminal_report(report, required, options.verbose));
  std::fflush(stdout);
  if (draft) write_draft(model, trace, settings, *draft, options.draft);
  return report.verdict <= required ? exit_passed : exit_failed;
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
  command.add("--require", o->require, "exact, conformant (default) or approximate")
      .value("VERDICT");
  command.add("--layers", o->layers, "Judge only these layers, such as 0,3-5").value("LIST");
  command.add("--profile", o->profile, "The port's declared choices of precision").value("FILE");
  command.add("--draft-profile", o->draft, "Write the profile that the trace suggests")
      .value("FILE");
  command
      .add("--weights", o->weights,
           "The port's dequantised weights; MODEL may then be a config.json")
      .value("DIR");
  command.flag("--list-weights", o->list_weights,
               "Print the tensors that the check needs, and stop");
  command.add("--json", o->json, "Write every finding as JSON; - for standard output")
      .value("FILE");
  command.add("--junit", o->junit, "Write JUnit XML, a test case for each tap").value("FILE");
  command.add("--html", o->html, "Write a self-contained page; implies --drift").value("FILE");
  command.flag("--no-gaps", o->no_gaps, "Judge only rows whose inputs are in the trace");
  command.flag("--fail-fast", o->fail_fast, "Stop at the first tap that is wrong");
  command.flag("--drift", o->drift, "Also measure each layer's own and inherited error");
  command.flag("-v,--verbose", o->verbose, "Print every finding, and a line for each tap");
  command.add_threads();
  return [o] { return run(*o); };
}

}  // namespace step5::commands
