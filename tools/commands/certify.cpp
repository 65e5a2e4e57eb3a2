#include "conformance/certify/suite/certify.hpp"

#include "conformance/certify/server/endpoint.hpp"
#include "ref_cpu/base/error.hpp"
#include "ref_cpu/base/folder.hpp"
#include "tools/cli/port_options.hpp"
#include "tools/cli/status_line.hpp"
#include "tools/commands/commands.hpp"

namespace step5::commands {
namespace {

struct CertifyArguments {
  PortOptions port;
  std::string tier;
  std::vector<std::string> areas;
  std::vector<std::string> skipped;
  std::string widths = "narrow";
  std::optional<Index> seed;
  std::string tokenizer;
  std::string json;
  std::string junit;
  std::string html;
  bool server = false;
  bool fail_fast = false;
  bool trust_weights = false;
};

certify::CertifyOptions options_of(const CertifyArguments& arguments) {
  if (arguments.widths != "narrow" && arguments.widths != "real") {
    throw InputError("--widths is \"{}\", expected narrow or real", arguments.widths);
  }
  certify::CertifyOptions options{.required = arguments.port.required(),
                                  .areas = {arguments.areas.begin(), arguments.areas.end()},
                                  .skipped = {arguments.skipped.begin(), arguments.skipped.end()},
                                  .real_widths = arguments.widths == "real",
                                  .fail_fast = arguments.fail_fast,
                                  .seed = arguments.seed ? Seed(*arguments.seed) : default_seed,
                                  .tokenizer = arguments.tokenizer,
                                  .checkpoints = arguments.port.checkpoints};
  if (!arguments.tier.empty()) options.tier = certify::tier_named(arguments.tier);
  if (arguments.server) {
    options.subject = certify::Subject::server;
    certify::require_placeholders(arguments.port.words);
  }
  options.trusts_weights = arguments.trust_weights;
  if (!arguments.port.profile.empty()) options.profile = read_profile(arguments.port.profile);
  validate(options);
  return options;
}

ExitStatus run(const CertifyArguments& arguments) {
  certify::CertifyOptions options = options_of(arguments);
  const Path folder = arguments.port.out;
  certify::require_program(arguments.port.words);
  require_one_standard_output({arguments.json, arguments.junit, arguments.html});
  make_folder(folder);  // the copies may be in it
  const std::vector inputs{arguments.port.profile, arguments.tokenizer};
  ResultFile json(arguments.json, inputs);
  ResultFile junit(arguments.junit, inputs);
  ResultFile html(arguments.html, inputs);
  const bool is_quiet =
      json.is_standard_output() || junit.is_standard_output() || html.is_standard_output();
  const StatusLine status;
  options.on_job = std::cref(status);
  options.on_area = [&](const certify::AreaResult& result) {
    if (!is_quiet) write_out(area_line(result));
  };
  certify::Driver driver(arguments.port.words, folder, arguments.port.time_limit());

  const certify::Certificate certificate = certify_port(driver, options);
  write_file(folder / "certificate.json", certificate_json(certificate));
  write_file(folder / "certificate.xml", certificate_junit(certificate));
  write_file(folder / "certificate.html", certificate_html(certificate, ""));
  json.write(certificate_json(certificate));
  junit.write(certificate_junit(certificate));
  if (html.is_wanted()) {
    const Path page_folder = std::filesystem::absolute(arguments.html).parent_path();
    html.write(certificate_html(certificate, std::filesystem::relative(folder, page_folder)));
  }
  for (const std::string& warning : certificate.warnings) warn(warning);
  if (!is_quiet) write_out(closing_text(certificate, folder));
  return certificate.passed() ? exit_passed : exit_failed;
}

}  // namespace

Action certify(Command& command) {
  const auto o = std::make_shared<CertifyArguments>();
  command.describe("Take a port through the whole suite, and write a certificate",
                   "step5 certify --tier dense -- python my_port.py");
  std::string names;
  for (const auto& area : step5::certify::areas(step5::certify::Subject::port))
    names += fmt::format(" {}", area.name);
  command.add("--tier", o->tier, "Require short, dense or sparse, and run nothing above it")
      .value("TIER");
  command.add("--areas", o->areas, "Require these and, without --tier, run no others:" + names)
      .value("LIST");
  command.add("--skip", o->skipped, "Leave these areas out").value("LIST");
  command.add("--widths", o->widths, "Of the fixtures: narrow (default) or real").value("WIDTHS");
  command.add("--seed", o->seed, 0, INT64_MAX, "Draws the weights and tokens (default: 1)");
  command.add("--tokenizer", o->tokenizer, "A tokenizer.json, in place of the synthetic one")
      .value("FILE");
  command.add("--json", o->json, "Also write the JSON here; - for standard output").value("FILE");
  command.add("--junit", o->junit, "Also write the JUnit XML here").value("FILE");
  command.add("--html", o->html, "Also write the page here").value("FILE");
  command.flag("--server", o->server,
               "COMMAND serves /v1/completions for the checkpoint {model} on the port {port}");
  command.flag("--trust-weights", o->trust_weights,
               "Only warn of a port's weights that quantising cannot explain");
  command.flag("--fail-fast", o->fail_fast, "Stop at the first case that fails");
  o->port.declare(command, "step5-certificate");
  return [o] { return run(*o); };
}

}  // namespace step5::commands
