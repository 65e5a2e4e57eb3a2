// The process between the harness and a port. See Process.
#pragma once

#include "conformance/certify/protocol/process.hpp"

namespace step5::certify {

struct WardenPipes {
  int input;     ///< the port's standard input
  int output;    ///< its standard output and error
  int lifeline;  ///< closes when the harness wants the port ended, or has died
  int report;    ///< takes a Process::Exit, once nothing of the port is left
};

/// To be called in a child, straight after fork().
[[noreturn]] void be_warden(const CommandLine& command, WardenPipes pipes) noexcept;

}  // namespace step5::certify
