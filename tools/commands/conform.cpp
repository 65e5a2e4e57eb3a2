#include "conformance/suites/conform.hpp"

#include <array>

#include "ref_cpu/base/error.hpp"
#include "ref_cpu/base/json.hpp"
#include "ref_cuda/cuda.hpp"
#include "tools/cli/bundled.hpp"
#include "tools/cli/status_line.hpp"
#include "tools/commands/commands.hpp"

namespace step5::commands {
namespace {

struct ConformArguments {
  std::string golden;
  std::vector<std::string> backends;
  std::string json;
  std::string tokenizer;
  bool slow = false;
};

Path find_goldens() {
  Path folder = bundled_path("golden");
  if (std::filesystem::is_directory(folder / "vendor")) return folder;
  throw InputError("{}: is missing, expected the goldens there or in --golden", folder.string());
}

OrderedJson device_json(bool is_quiet) {
  if (!cuda::unavailable_reason().empty()) return nullptr;
  const cuda::Device device = cuda::describe_device();
  if (!is_quiet) {
    print_out("{}, driver {}, CUDA {}; its tensor cores {} the probe\n\n", device.name,
              device.driver, device.runtime, device.tensor_cores_match ? "pass" : "fail");
  }
  return {{"name", device.name},
          {"driver", device.driver},
          {"cuda", device.runtime},
          {"tensor_cores_match", device.tensor_cores_match}};
}

ExitStatus run(const ConformArguments& options) {
  ConformOptions settings{options.golden.empty() ? find_goldens() : Path(options.golden),
                          {},
                          options.slow,
                          options.tokenizer};
  for (const std::string& name : options.backends) {
    settings.backends.push_back(backend_named(name));
    require_available(settings.backends.back());
  }
  if (options.backends.empty())
    settings.backends.assign(std::begin(all_backends), std::end(all_backends));
  ResultFile json_file(options.json, {options.tokenizer});
  const StatusLine progress;
  settings.on_start = std::cref(progress);

  OrderedJson json{{"format", "step5-conform"},
                   {"version", 1},
                   {"step5", STEP5_VERSION},
                   {"device", device_json(json_file.is_standard_output())}};
  constexpr std::array<std::string_view, 3> labels{"passed", "FAILED", "skipped"};
  std::array<int, 3> counts{};
  const auto print_row = [&](std::string_view check, std::string_view subject,
                             std::string_view status, std::string_view detail) {
    if (json_file.is_standard_output()) return;
    print_out("{:<27}{:<15}{:<9}{}\n", check, subject, status, detail);
  };
  print_row("check", "on", "result", "detail");
  step5::conform(settings, [&](const Outcome& outcome) {
    const int status = static_cast<int>(outcome.status);
    ++counts.at(status);
    print_row(outcome.check, outcome.subject, labels.at(status), outcome.detail);
    json["outcomes"].push_back(
        {{"check", outcome.check},
         {"on", outcome.subject},
         {"status", outcome.status == Outcome::Status::failed ? "failed" : labels.at(status)},
         {"detail", outcome.detail}});
  });
  json_file.write(to_text(json), fmt::format("\n{} passed, {} failed, {} skipped\n", counts[0],
                                             counts[1], counts[2]));
  return counts[1] == 0 ? exit_passed : exit_failed;
}

}  // namespace

Action conform(Command& command) {
  const auto o = std::make_shared<ConformArguments>();
  command.describe("Run the bundled suite on every back end present", "step5 conform");
  command.flag("--slow", o->slow, "Add the checks that take minutes on a CPU");
  command
      .add("--backend", o->backends,
           "Only these, which must be present: scalar, cpu, cuda, cuda-emulated")
      .value("NAME");
  command.add("--golden", o->golden, "The folder of goldens").value("DIR");
  command.add("--tokenizer", o->tokenizer, "Also check this tokenizer.json").value("FILE");
  command.add("--json", o->json, "Also write the table as JSON; - for standard output")
      .value("FILE");
  command.add_threads();
  return [o] { return run(*o); };
}

}  // namespace step5::commands
