// The options that say how the cuda back end uses memory.
#pragma once

#include "conformance/backends.hpp"
#include "tools/cli/command.hpp"

namespace step5 {

/// The value of --vram.
Index parse_device_bytes(const std::string& text);

class DeviceOptions {
 public:
  /// This object must outlive parsing.
  void declare(Command& command);

  /// An InputError if an option is bad, or is given for another back end.
  std::unique_ptr<Engine> make_engine(Backend backend, const Model& model) const;
  /// To standard error, if it was asked for.
  void report(const Engine& engine) const;

 private:
  std::string vram_;
  std::optional<Index> expert_slots_;
  bool host_cache_ = false;
  std::string transfer_;
  bool report_ = false;
};

}  // namespace step5
