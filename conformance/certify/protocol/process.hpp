// A port's process, which never outlives this object, or the harness.
#pragma once

#include <sys/types.h>

#include <optional>
#include <vector>

#include "ref_cpu/base/file.hpp"

namespace step5::certify {

using CommandLine = std::vector<std::string>;

/// The port is the child of a warden: a process that adopts whatever the port leaves behind, even
/// in other groups and sessions, and ends it all when the port exits or the harness is gone.
class Process {
 public:
  struct Exit {
    int start_error = 0;  ///< an errno, if the program could not be started
    int wait_status = 0;

    bool is_clean() const { return start_error == 0 && wait_status == 0; }
    bool has_status(int status) const;
    /// Such as "exited with status 3".
    std::string describe() const;
  };

  /// Starts the command in its own process group, without a shell.
  explicit Process(const CommandLine& command);
  Process(const Process&) = delete;
  Process& operator=(const Process&) = delete;
  /// Sends SIGTERM, then SIGKILL, and returns when nothing is left.
  ~Process();

  void send(std::string_view line) const;
  void close_input() { input_ = Descriptor(); }

  /// What it has printed on either stream. Waits a few milliseconds if that is nothing.
  std::string read_output();
  /// Empty while the port, or anything that it started, still runs.
  const std::optional<Exit>& exit();

 private:
  Descriptor input_, output_, lifeline_, report_;
  Descriptor their_input_;  // held open, so that a send() to a dead port raises no SIGPIPE
  pid_t warden_ = -1;
  std::optional<Exit> exit_;
};

struct FinishedProcess {
  Process::Exit exit;
  std::string output;  ///< on both streams
};

FinishedProcess run_to_end(const CommandLine& command);

/// An InputError unless the command names a program that can be run.
void require_program(const CommandLine& command);

/// As one would type it in a shell.
std::string shell_text(const CommandLine& command);

}  // namespace step5::certify
