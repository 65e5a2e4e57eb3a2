#include "tools/cli/process_setup.hpp"

#include <fcntl.h>
#include <unistd.h>

#include <atomic>
#include <csignal>
#include <cstdlib>

#include "ref_cpu/base/temporaries.hpp"
#include "tools/cli/command.hpp"
#include "tools/cli/output.hpp"
#include "tools/cli/status_line.hpp"

namespace step5 {
namespace {

std::atomic<const char*> interrupt_advice = nullptr;

std::atomic<bool> is_exit_foreign = false;

void end_if_foreign() {
  if (!is_exit_foreign) return;
  remove_temporaries();
  write_error(
      "step5: a library gave up; if it could not start threads, try fewer with --threads\n");
  ::_exit(exit_environment);
}

void end_by_signal(int number) {
  // The main thread makes the files, so it is the one to stop.
  if (::gettid() != ::getpid()) {
    ::tgkill(::getpid(), ::getpid(), number);
    return;
  }
  remove_temporaries();
  StatusLine::clear();
  write_error("step5: interrupted by ");
  write_error(number == SIGINT ? "SIGINT" : number == SIGTERM ? "SIGTERM" : "SIGHUP");
  if (const char* advice = interrupt_advice) {
    write_error("; ");
    write_error(advice);
  }
  write_error("\n");

  // A shell leaves its loop only if the program died of the signal.
  std::signal(number, SIG_DFL);
  sigset_t own;
  ::sigemptyset(&own);
  ::sigaddset(&own, number);
  ::pthread_sigmask(SIG_UNBLOCK, &own, nullptr);
  std::raise(number);
  ::_exit(128 + number);  // a container's first process cannot die of its own signal
}

}  // namespace

void handle_signals() {
  std::signal(SIGPIPE, SIG_IGN);
  std::signal(SIGXFSZ, SIG_IGN);
  struct sigaction ending {};
  ending.sa_handler = end_by_signal;
  ending.sa_flags = SA_RESTART;
  ::sigfillset(&ending.sa_mask);
  for (const int number : {SIGINT, SIGTERM, SIGHUP}) {
    struct sigaction inherited {};
    ::sigaction(number, nullptr, &inherited);
    const bool is_under_nohup = inherited.sa_handler == SIG_IGN;
    if (!is_under_nohup) ::sigaction(number, &ending, nullptr);
  }
}

ForeignExitGuard::ForeignExitGuard() { is_exit_foreign = std::atexit(end_if_foreign) == 0; }
ForeignExitGuard::~ForeignExitGuard() { is_exit_foreign = false; }

void advise_on_interrupt(const char* advice) { interrupt_advice = advice; }

void reserve_standard_streams() {
  for (const int stream : {STDIN_FILENO, STDOUT_FILENO, STDERR_FILENO}) {
    // open() takes the lowest free number.
    if (::fcntl(stream, F_GETFD) < 0)
      ::open("/dev/null", stream == STDIN_FILENO ? O_WRONLY : O_RDONLY);
  }
}

}  // namespace step5
