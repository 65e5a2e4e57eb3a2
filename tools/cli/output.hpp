// Where a subcommand's results and warnings go.
#pragma once

#include <fmt/core.h>

#include <optional>
#include <vector>

#include "ref_cpu/base/file.hpp"

namespace step5 {

/// Writes to standard output at once. A full disk or a closed pipe is an EnvironmentError.
void write_out(std::string_view text);

template <class... Args>
void print_out(fmt::format_string<Args...> format, Args&&... args) {
  write_out(fmt::format(format, std::forward<Args>(args)...));
}

/// Writes to standard error, whose failure changes no result. Safe in a signal handler.
void write_error(std::string_view text) noexcept;

/// Prints one line to standard error.
void warn(std::string_view message);

/// The file of an option such as --json: none for an empty path, and standard output for "-". It is
/// opened before the work starts, so that a bad path costs no run.
class ResultFile {
 public:
  /// An InputError if `path` is one of the `inputs`.
  explicit ResultFile(const std::string& path, const std::vector<std::string>& inputs = {});

  bool is_wanted() const { return is_standard_output_ || file_.has_value(); }
  /// The text for people then gives way.
  bool is_standard_output() const { return is_standard_output_; }

  void write(std::string_view result);
  /// Also prints `summary`, unless it gives way.
  void write(std::string_view result, std::string_view summary);

 private:
  bool is_standard_output_;
  std::optional<AtomicFile> file_;
};

/// An InputError if several of these options' values are "-".
void require_one_standard_output(const std::vector<std::string>& paths);

}  // namespace step5
