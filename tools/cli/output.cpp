#include "tools/cli/output.hpp"

#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstring>

#include "ref_cpu/base/error.hpp"
#include "ref_cpu/checkpoint/safetensors.hpp"
#include "tools/cli/status_line.hpp"

namespace step5 {

void write_out(std::string_view text) {
  StatusLine::clear();
  if (std::fwrite(text.data(), 1, text.size(), stdout) != text.size() || std::fflush(stdout) != 0) {
    throw EnvironmentError("cannot write standard output: {}", std::strerror(errno));
  }
  // The C library drops what it failed to flush, so only this flag tells of another writer's loss.
  if (std::ferror(stdout) != 0) throw EnvironmentError("cannot write standard output");
}

void write_error(std::string_view text) noexcept {
  [[maybe_unused]] const auto written = ::write(STDERR_FILENO, text.data(), text.size());
}

void warn(std::string_view message) {
  StatusLine::clear();
  write_error(fmt::format("step5: warning: {}\n", printable(message)));
}

ResultFile::ResultFile(const std::string& path, const std::vector<std::string>& inputs)
    : is_standard_output_(path == "-") {
  if (path.empty() || is_standard_output_) return;
  for (const std::string& input : inputs) refuse_to_overwrite(path, input);
  file_.emplace(path);
}

void ResultFile::write(std::string_view result) {
  if (file_) file_->commit(result);
  if (is_standard_output_) write_out(result);
}

void ResultFile::write(std::string_view result, std::string_view summary) {
  write(result);
  if (!is_standard_output_) write_out(summary);
}

void require_one_standard_output(const std::vector<std::string>& paths) {
  if (std::ranges::count(paths, "-") <= 1) return;
  throw InputError("several reports go to standard output, expected - for one at most");
}

}  // namespace step5
