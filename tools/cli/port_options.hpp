// The options of the subcommands that drive a port.
#pragma once

#include "conformance/certify/protocol/driver.hpp"
#include "conformance/verdict.hpp"
#include "tools/cli/command.hpp"

namespace step5 {

struct PortOptions {
  /// `default_out` is the folder that the subcommand writes to.
  void declare(Command& command, const std::string& default_out);

  Verdict required() const;
  certify::TimeLimit time_limit() const;

  std::vector<std::string> words;
  std::string out;
  std::string require = "conformant";
  std::string profile;
  std::string checkpoints;
  std::string timeout;
  std::string timeout_per_token;
};

}  // namespace step5
