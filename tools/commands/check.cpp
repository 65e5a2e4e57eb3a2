#include "conformance/check.hpp"

#include <list>

#include "fixtures/fixtures.hpp"
#include "ref_cpu/base/error.hpp"
#include "tools/cli/lists.hpp"
#include "tools/commands/commands.hpp"

namespace step5::commands {
namespace {

struct CheckArguments {
  std::string model;
  std::string trace;
  std::string require = "conformant";
  std::string layers;
  std::string json;
  std::string junit;
  std::string html;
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

ExitStatus run(const CheckArguments& options) {
  const Verdict required = required_verdict(options.require);
  const Model model = open_model(options.model);
  const Trace trace(options.trace, model.config);
  CheckOptions settings{.fills_gaps = !options.no_gaps,
                        .fail_fast = options.fail_fast,
                        .drift = options.drift || !options.html.empty()};
  if (!options.layers.empty()) {
    settings.layers = parse_list(options.layers, std::ssize(model.layers), "--layers");
  }

  std::list<Output> outputs;
  for (const auto& [path, format] :
       {std::pair(options.json, &json_report), std::pair(options.junit, &junit_report),
        std::pair(options.html, &html_report)}) {
    if (path.empty() || path == "-") continue;
    refuse_to_overwrite(path, options.trace);
    outputs.emplace_back(path, format);
  }

  const Report report = step5::check(model, trace, settings);
  for (Output& output : outputs) output.file.commit(output.render(report, required));
  for (const std::string& warning : report.warnings) warn(warning);
  fmt::print("{}", options.json == "-" ? json_report(report, required)
                                       : terminal_report(report, required, options.verbose));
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
