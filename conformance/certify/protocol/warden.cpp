// The harness has threads, so this fork of it keeps to system calls and malloc, which glibc makes
// safe after fork().
#include "conformance/certify/protocol/warden.hpp"

#include <dirent.h>
#include <fcntl.h>
#include <poll.h>
#include <spawn.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <cstring>
#include <memory>

namespace step5::certify {
namespace {

constexpr int tick_ms = 5;
/// Launchers such as mpirun and docker need a moment to pass SIGTERM on.
constexpr int grace_ticks = 2000 / tick_ms;

/// The names in a folder of /proc that are numbers.
std::vector<int> numbered_entries(const char* folder) {
  std::vector<int> numbers;
  const std::unique_ptr<DIR, int (*)(DIR*)> listing(::opendir(folder), ::closedir);
  while (const dirent* entry = listing ? ::readdir(listing.get()) : nullptr) {
    if (const int number = std::atoi(entry->d_name); number > 0) numbers.push_back(number);
  }
  return numbers;
}

pid_t parent_of(pid_t process) {
  const std::string path = "/proc/" + std::to_string(process) + "/stat";
  const Descriptor file(::open(path.c_str(), O_RDONLY));
  std::array<char, 256> text{};  // "pid (name) state parent …"
  if (::read(file.get(), text.data(), text.size() - 1) <= 0) return 0;
  const char* name_end = std::strrchr(text.data(), ')');
  return name_end != nullptr ? std::atoi(name_end + 4) : 0;
}

/// Each round makes the warden the parent of the next generation.
void kill_descendants() {
  while (::waitpid(-1, nullptr, WNOHANG) >= 0) {
    std::vector<pid_t> killed;
    for (const pid_t process : numbered_entries("/proc")) {
      if (parent_of(process) == ::getpid() && ::kill(process, SIGKILL) == 0) {
        killed.push_back(process);
      }
    }
    if (killed.empty()) return;  // what is left belongs to another user
    for (const pid_t process : killed) ::waitpid(process, nullptr, 0);
  }
}

/// Returns an errno.
int spawn_port(const CommandLine& command, pid_t& port) {
  std::vector<char*> arguments;
  for (const std::string& word : command) arguments.push_back(const_cast<char*>(word.c_str()));
  arguments.push_back(nullptr);

  sigset_t all;
  sigset_t none;
  ::sigfillset(&all);
  ::sigemptyset(&none);
  posix_spawnattr_t settings;
  ::posix_spawnattr_init(&settings);
  ::posix_spawnattr_setsigdefault(&settings, &all);
  ::posix_spawnattr_setsigmask(&settings, &none);
  ::posix_spawnattr_setflags(
      &settings, POSIX_SPAWN_SETPGROUP | POSIX_SPAWN_SETSIGDEF | POSIX_SPAWN_SETSIGMASK);
  const int error =
      ::posix_spawnp(&port, arguments[0], nullptr, &settings, arguments.data(), environ);
  ::posix_spawnattr_destroy(&settings);
  return error;
}

/// Leaves the port unreaped, so that the id of its group stays its own.
bool has_exited(pid_t port) {
  siginfo_t info{};
  return ::waitid(P_PID, port, &info, WEXITED | WNOHANG | WNOWAIT) != 0 || info.si_pid != 0;
}

int watch_port(pid_t port, int lifeline) {
  pollfd harness{lifeline, POLLIN, 0};
  while (!has_exited(port) && ::poll(&harness, 1, tick_ms) <= 0) continue;
  ::kill(-port, SIGTERM);
  for (int tick = 0; tick < grace_ticks && !has_exited(port); ++tick) ::poll(nullptr, 0, tick_ms);
  ::kill(-port, SIGKILL);
  ::kill(port, SIGKILL);  // it may have left its group
  int status = 0;
  ::waitpid(port, &status, 0);
  kill_descendants();
  return status;
}

}  // namespace

void be_warden(const CommandLine& command, WardenPipes pipes) noexcept {
  // Whatever ends the harness, or its whole group, must leave the warden to clean up.
  ::setpgid(0, 0);
  for (const int signal : {SIGINT, SIGTERM, SIGHUP, SIGPIPE}) std::signal(signal, SIG_IGN);
  std::signal(SIGCHLD, SIG_DFL);
  ::prctl(PR_SET_CHILD_SUBREAPER, 1);
  ::prctl(PR_SET_NAME, "step5-warden");

  ::dup2(pipes.input, STDIN_FILENO);
  ::dup2(pipes.output, STDOUT_FILENO);
  ::dup2(pipes.output, STDERR_FILENO);
  for (const int open : numbered_entries("/proc/self/fd")) {
    if (open > STDERR_FILENO && open != pipes.lifeline && open != pipes.report) ::close(open);
  }

  pid_t port = 0;
  Process::Exit exit{.start_error = spawn_port(command, port)};
  if (exit.start_error == 0) exit.wait_status = watch_port(port, pipes.lifeline);
  ::_exit(::write(pipes.report, &exit, sizeof exit) == sizeof exit ? 0 : 1);
}

}  // namespace step5::certify
