#include <iostream>

#include "conformance/certify/protocol/server.hpp"
#include "ref_cpu/base/error.hpp"
#include "tools/commands/commands.hpp"

namespace step5::commands {
namespace {

struct ServeArguments {
  std::string job;
  std::string backend = "cpu";
  std::string fault;
  std::optional<Index> max_tokens;
  bool once = false;
};

ExitStatus run(const ServeArguments& arguments) {
  certify::ServerOptions options{.simulates = !arguments.fault.empty(),
                                 .max_tokens = arguments.max_tokens};
  options.backend = backend_named(arguments.backend);
  if (options.simulates && arguments.fault != "none") options.fault = &fault_named(arguments.fault);
  require_available(options.backend);

  std::string path = arguments.job;
  do {
    const certify::Job job = certify::read_job(path);
    certify::Reply reply = serve_job(job, options);
    reply.more = !arguments.once;
    write_file(job.reply, reply_text(reply));
  } while (!arguments.once && std::getline(std::cin, path));
  return exit_passed;
}

}  // namespace

Action serve(Command& command) {
  const auto o = std::make_shared<ServeArguments>();
  command.describe("Be a port: answer the jobs of certify and bisect with a back end",
                   "step5 certify --require exact -- step5 serve --backend cpu");
  command.add("job", o->job, "The first job; standard input names the others")
      .value("JOB")
      .required();
  command.add("--backend", o->backend, "scalar, cpu (default), cuda or cuda-emulated")
      .value("NAME");
  command.flag("--once", o->once, "Exit after one job");
  command.add("--fault", o->fault, "For trials: be a simulated port with this fault, or with none")
      .value("ID");
  command.add("--max-tokens", o->max_tokens, 1, INT64_MAX, "For trials: refuse longer sequences");
  command.add_threads();
  return [o] { return run(*o); };
}

}  // namespace step5::commands
