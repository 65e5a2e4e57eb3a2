// What the program arranges before it runs a subcommand.
#pragma once

namespace step5 {

/// SIGINT, SIGTERM and SIGHUP remove the temporary files, print one line, and then end the program
/// as they would have. A closed pipe and a file that is too large become errors of the write.
void handle_signals();

/// Adds to an interrupt's line. `advice` must be a literal.
void advise_on_interrupt(const char* advice);

/// While this lives, a library's exit() ends the program with the status of a failed machine.
/// OpenMP exits with 1 if it cannot start a thread, which would read as a verdict.
class ForeignExitGuard {
 public:
  ForeignExitGuard();
  ForeignExitGuard(const ForeignExitGuard&) = delete;
  ForeignExitGuard& operator=(const ForeignExitGuard&) = delete;
  ~ForeignExitGuard();
};

/// A standard stream that was closed keeps failing, and no file that is opened can take its place.
void reserve_standard_streams();

}  // namespace step5
