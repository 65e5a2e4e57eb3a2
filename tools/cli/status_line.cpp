#include "tools/cli/status_line.hpp"

#include <fmt/core.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include <atomic>
#include <cstdlib>

#include "ref_cpu/checkpoint/safetensors.hpp"
#include "ref_cpu/text/utf8.hpp"
#include "tools/cli/output.hpp"

namespace step5 {
namespace {

constexpr std::string_view erase_line = "\r\x1b[K";

std::atomic<bool> status_is_shown = false;

/// Zero unless standard error is a terminal that can erase a line.
std::size_t terminal_columns() {
  const char* kind = std::getenv("TERM");
  winsize size{};
  if (kind != nullptr && std::string_view(kind) == "dumb") return 0;
  if (::ioctl(STDERR_FILENO, TIOCGWINSZ, &size) != 0) return 0;
  return size.ws_col > 0 ? size.ws_col : 80;
}

}  // namespace

void StatusLine::operator()(std::string_view activity) const {
  const std::size_t columns = terminal_columns();
  if (columns == 0) return;
  std::string line = printable(activity);
  // A line that wraps cannot be erased.
  if (line.size() >= columns) line.resize(text::start_of_character(line, columns - 1));
  status_is_shown = true;
  write_error(std::string(erase_line) + line);
}

void StatusLine::operator()(const std::string& item, Index done, Index total) const {
  (*this)(fmt::format("[{}/{}] {}", done + 1, total, item));
}

void StatusLine::clear() noexcept {
  if (status_is_shown.exchange(false)) write_error(erase_line);
}

}  // namespace step5
