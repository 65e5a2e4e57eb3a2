#pragma once

#include <array>
#include <csignal>

namespace step5::certify {

/// While one exists, the first SIGINT, SIGTERM or SIGHUP is only noted, so that the work can stop
/// in good order and be reported. The same signal a second time ends the program.
class Interrupts {
 public:
  Interrupts();
  Interrupts(const Interrupts&) = delete;
  Interrupts& operator=(const Interrupts&) = delete;
  ~Interrupts();

  bool arrived() const;

 private:
  std::array<struct sigaction, 3> earlier_{};
};

}  // namespace step5::certify
