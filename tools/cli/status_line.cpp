#include "tools/cli/status_line.hpp"

#include <fmt/core.h>
#include <unistd.h>

#include "ref_cpu/checkpoint/safetensors.hpp"

namespace step5 {

StatusLine::~StatusLine() {
  if (shown_) std::fputs("\r\x1b[K", stderr);
}

void StatusLine::operator()(const std::string& item, Index done, Index total) {
  shown_ = isatty(STDERR_FILENO) != 0;
  if (shown_) fmt::print(stderr, "\r\x1b[K[{}/{}] {}", done + 1, total, printable(item));
}

}  // namespace step5
