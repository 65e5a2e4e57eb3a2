#include "conformance/certify/protocol/process.hpp"

#include <fcntl.h>
#include <poll.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <sstream>

#include "conformance/certify/protocol/warden.hpp"
#include "ref_cpu/base/error.hpp"

namespace step5::certify {
namespace {

struct Pipe {
  Pipe() {
    std::array<int, 2> ends{};
    if (::pipe2(ends.data(), O_CLOEXEC) != 0) {
      throw EnvironmentError("cannot make a pipe: {}", std::strerror(errno));
    }
    read = above_standard_streams(Descriptor(ends[0]));
    write = above_standard_streams(Descriptor(ends[1]));
  }

  /// The harness may have been started with one of its streams closed.
  static Descriptor above_standard_streams(const Descriptor& end) {
    return Descriptor(::fcntl(end.get(), F_DUPFD_CLOEXEC, STDERR_FILENO + 1));
  }

  Descriptor read, write;
};

bool is_program(const Path& path) {
  std::error_code unreadable;
  return std::filesystem::is_regular_file(path, unreadable) && ::access(path.c_str(), X_OK) == 0;
}

}  // namespace

bool Process::Exit::has_status(int status) const {
  return start_error == 0 && WIFEXITED(wait_status) && WEXITSTATUS(wait_status) == status;
}

std::string Process::Exit::describe() const {
  if (start_error != 0) return fmt::format("could not be started: {}", std::strerror(start_error));
  if (WIFEXITED(wait_status)) return fmt::format("exited with status {}", WEXITSTATUS(wait_status));
  return fmt::format("was ended by signal {} ({})", WTERMSIG(wait_status),
                     ::strsignal(WTERMSIG(wait_status)));
}

Process::Process(const CommandLine& command) {
  Pipe input;
  Pipe output;
  Pipe lifeline;
  Pipe report;
  warden_ = ::fork();
  if (warden_ < 0) throw EnvironmentError("cannot start the port: {}", std::strerror(errno));
  if (warden_ == 0) {
    be_warden(command,
              {input.read.get(), output.write.get(), lifeline.read.get(), report.write.get()});
  }
  input_ = std::move(input.write);
  their_input_ = std::move(input.read);
  output_ = std::move(output.read);
  lifeline_ = std::move(lifeline.write);
  report_ = std::move(report.read);
  ::fcntl(input_.get(), F_SETFL, O_NONBLOCK);
}

Process::~Process() {
  lifeline_ = Descriptor();
  while (!exit()) read_output();  // a port that says goodbye must not block on a full pipe
}

void Process::send(std::string_view line) const {
  // A port that does not read its input will miss the time limit.
  [[maybe_unused]] const auto written = ::write(input_.get(), line.data(), line.size());
}

std::string Process::read_output() {
  constexpr int pause_ms = 5;
  pollfd output{output_.get(), POLLIN, 0};  // once it is closed, poll() only pauses
  if (::poll(&output, 1, pause_ms) <= 0) return "";
  std::string text(1 << 20, '\0');
  const Index count = ::read(output_.get(), text.data(), text.size());
  if (count == 0) output_ = Descriptor();
  text.resize(std::max<Index>(count, 0));
  return text;
}

const std::optional<Process::Exit>& Process::exit() {
  pollfd report{report_.get(), POLLIN, 0};
  if (exit_ || ::poll(&report, 1, 0) <= 0) return exit_;
  Exit reported;
  const bool has_reported = ::read(report_.get(), &reported, sizeof reported) == sizeof reported;
  int status = 0;
  while (::waitpid(warden_, &status, 0) < 0 && errno == EINTR) continue;
  exit_ = has_reported ? reported : Exit{0, status};
  return exit_;
}

FinishedProcess run_to_end(const CommandLine& command) {
  Process process(command);
  process.close_input();
  std::string output;
  while (!process.exit()) output += process.read_output();
  return {process.exit().value(), output + process.read_output()};
}

void require_program(const CommandLine& command) {
  if (command.empty()) throw InputError("expected the port's command after -- (see --help)");
  const std::string& name = command.front();
  if (name.find('/') != name.npos) {
    if (is_program(name)) return;
  } else {
    const char* path = std::getenv("PATH");
    std::istringstream folders(path != nullptr ? path : "/bin:/usr/bin");
    for (std::string folder; std::getline(folders, folder, ':');) {
      if (is_program(Path(folder) / name)) return;
    }
  }
  throw InputError("\"{}\" cannot be run, expected an executable file{}", name,
                   name.find(' ') != name.npos ? " (there is no shell: pass each word apart)" : "");
}

std::string shell_text(const CommandLine& command) {
  const auto is_plain = [](unsigned char c) {
    return std::isalnum(c) != 0 || std::strchr("_-+=:,./@%", c) != nullptr;
  };
  std::string text;
  for (const std::string& word : command) {
    if (!text.empty()) text += ' ';
    if (!word.empty() && std::ranges::all_of(word, is_plain)) {
      text += word;
      continue;
    }
    text += '\'';
    for (const char c : word) text += c == '\'' ? std::string("'\\''") : std::string(1, c);
    text += '\'';
  }
  return text;
}

}  // namespace step5::certify
