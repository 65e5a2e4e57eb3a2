#include "conformance/profile/profile.hpp"
#include "conformance/vectors/vectors.hpp"
#include "ref_cpu/base/error.hpp"
#include "ref_cpu/base/file.hpp"
#include "tools/cli/reports.hpp"
#include "tools/cli/status_line.hpp"
#include "tools/commands/commands.hpp"

namespace step5::commands {
namespace {

struct CheckOpArguments {
  std::string folder;
  std::string outputs;
  std::string backend;
  std::string profile;
  std::vector<std::string> cases;
  std::string require = "conformant";
  std::string json;
  bool verbose = false;
};

std::vector<vectors::Result> judge_outputs(const vectors::Folder& folder,
                                           const CheckOpArguments& arguments) {
  const Profile profile = arguments.profile.empty() ? Profile() : read_profile(arguments.profile);
  StatusLine status;
  if (arguments.backend.empty()) {
    return folder.check_with(profile,
                             arguments.outputs.empty() ? arguments.folder : arguments.outputs,
                             std::ref(status));
  }
  const vectors::Kernel kernel = vectors::backend_kernel(arguments.backend);
  std::vector<vectors::Result> results;
  for (const std::string& id : folder.ids()) {
    status(id, std::ssize(results), std::ssize(folder.ids()));
    const vectors::Case problem = folder.read(id);
    results.push_back(judge(problem, kernel(problem), profile));
  }
  return results;
}

ExitStatus run_check_op(const CheckOpArguments& arguments) {
  const Verdict required = required_verdict(arguments.require);
  if (!arguments.backend.empty() && !arguments.outputs.empty()) {
    throw InputError("--backend and OUTPUTS both give the outputs, expected one of them");
  }
  if (!arguments.outputs.empty() && !std::filesystem::is_directory(arguments.outputs)) {
    throw InputError("{}: is not a folder, expected one with ID/output.* for each case",
                     arguments.outputs);
  }
  const vectors::Folder folder(arguments.folder, arguments.cases);
  ResultFile json(arguments.json, {Path(arguments.folder) / "manifest.json", arguments.profile});

  const std::vector<vectors::Result> results = judge_outputs(folder, arguments);
  for (const vectors::Result& result : results) {
    if (result.status == vectors::Result::Status::unreadable) throw InputError("{}", result.detail);
  }
  if (folder.left_out() > 0)
    warn(fmt::format("--cases skipped {} of the folder's cases", folder.left_out()));
  json.write(json_report(results, required), terminal_report(results, required, arguments.verbose));
  return verdict_of(results) <= required ? exit_passed : exit_failed;
}

}  // namespace

Action check_op(Command& command) {
  const auto o = std::make_shared<CheckOpArguments>();
  command.describe("Judge a kernel's outputs for a folder from `step5 vectors`",
                   "step5 check-op vectors outputs --cases select-regions");
  command.add("vectors", o->folder, "The folder of cases").value("DIR").required();
  command.add("outputs", o->outputs, "Holds ID/output.safetensors, .npy or .bin (default: DIR)")
      .value("OUTPUTS");
  command.add("--cases", o->cases, "Judge only these ops or case ids; ids may hold *")
      .value("LIST");
  command.add("--require", o->require, "exact, conformant (default) or approximate")
      .value("VERDICT");
  command.add("--profile", o->profile, "The kernels' declared choices of precision").value("FILE");
  command.add("--json", o->json, "Write every result as JSON; - for standard output").value("FILE");
  command.add("--backend", o->backend, "Judge this back end in place of files: scalar, cpu or cuda")
      .value("NAME");
  command.flag("-v,--verbose", o->verbose, "Print every finding, and a line for each case");
  command.add_threads();
  return [o] { return run_check_op(*o); };
}

}  // namespace step5::commands
