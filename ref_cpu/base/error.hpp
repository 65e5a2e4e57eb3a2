#pragma once

#include <fmt/core.h>

#include <stdexcept>
#include <utility>

namespace step5 {

/// The input or the request cannot be used. The message names the file, the item and what was
/// expected. The command line exits with status 2.
class InputError : public std::runtime_error {
 public:
  template <class... Args>
  explicit InputError(fmt::format_string<Args...> message, Args&&... args)
      : std::runtime_error(fmt::format(message, std::forward<Args>(args)...)) {}
};

/// The machine failed the request: no device, no memory, no disk space. Exit status 3.
class EnvironmentError : public std::runtime_error {
 public:
  template <class... Args>
  explicit EnvironmentError(fmt::format_string<Args...> message, Args&&... args)
      : std::runtime_error(fmt::format(message, std::forward<Args>(args)...)) {}
};

}  // namespace step5
