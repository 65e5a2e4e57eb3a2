#include "tools/cli/port_options.hpp"

#include <unistd.h>

#include "ref_cpu/base/error.hpp"
#include "tools/cli/reports.hpp"

namespace step5 {

void PortOptions::declare(Command& command, const std::string& default_out) {
  out = default_out;
  command.add_words("command", words, "The port, after --. It gets a job's path as one more word")
      .value("COMMAND");
  command.add("--out", out, "The folder for results and logs (default: " + out + ")").value("DIR");
  command.add("--checkpoints", checkpoints, "Write synthetic checkpoints here, and keep them")
      .value("DIR");
  command.add("--require", require, "exact, conformant (default) or approximate").value("VERDICT");
  command.add("--profile", profile, "The port's deliberate choices").value("FILE");
  command.add("--timeout", timeout, 0, INT32_MAX,
              "Seconds for each job; 0 for no limit (default: 600, and 1 for each token)");
  command.add("--timeout-per-token", timeout_per_token, 0, INT32_MAX,
              "Seconds to add for each of a job's tokens");
  command.add_threads();
}

Verdict PortOptions::required() const { return required_verdict(require); }

certify::TimeLimit PortOptions::time_limit() const {
  const certify::TimeLimit usual;
  return {timeout.value_or(usual.seconds),
          timeout_per_token.value_or(timeout ? 0 : usual.seconds_per_token)};
}

void show_activity(std::string_view text) {
  if (::isatty(STDERR_FILENO) != 0) fmt::print(stderr, "\r\x1b[K{}", text);
}

}  // namespace step5
