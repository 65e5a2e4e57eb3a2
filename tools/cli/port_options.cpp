#include "tools/cli/port_options.hpp"

#include <charconv>
#include <cmath>

#include "ref_cpu/base/error.hpp"
#include "tools/cli/reports.hpp"

namespace step5 {
namespace {

double parse_seconds(std::string_view text, std::string_view option) {
  double seconds = 0;
  const auto [end, error] = std::from_chars(text.begin(), text.end(), seconds);
  if (error == std::errc() && end == text.end() && seconds >= 0 && std::isfinite(seconds))
    return seconds;
  throw InputError("{} has \"{}\", expected seconds, such as 90 or 0.5", option, text);
}

}  // namespace

void PortOptions::declare(Command& command, const std::string& default_out) {
  out = default_out;
  command.add_words("command", words, "The port, after --. It gets a job's path as one more word")
      .value("COMMAND");
  command.add("--out", out, "The folder for results and logs (default: " + out + ")").value("DIR");
  command.add("--checkpoints", checkpoints, "Write synthetic checkpoints here, and keep them")
      .value("DIR");
  command.add("--require", require, "exact, conformant (default) or approximate").value("VERDICT");
  command.add("--profile", profile, "The port's deliberate choices").value("FILE");
  command
      .add("--timeout", timeout,
           "Seconds for each job; 0 for no limit (default: 600, and 1 for each token)")
      .value("S");
  command.add("--timeout-per-token", timeout_per_token, "Seconds to add for each of a job's tokens")
      .value("S");
  command.add_threads();
}

Verdict PortOptions::required() const { return required_verdict(require); }

certify::TimeLimit PortOptions::time_limit() const {
  certify::TimeLimit limit;
  if (!timeout.empty()) limit = {parse_seconds(timeout, "--timeout"), 0};
  if (!timeout_per_token.empty())
    limit.seconds_per_token = parse_seconds(timeout_per_token, "--timeout-per-token");
  return limit;
}

}  // namespace step5
