#include "conformance/certify/protocol/interrupts.hpp"

#include <atomic>

namespace step5::certify {
namespace {

constexpr std::array<int, 3> interrupting_signals{SIGINT, SIGTERM, SIGHUP};
std::atomic<bool> was_interrupted = false;
std::atomic<const struct sigaction*> earlier_actions = nullptr;

void note_interrupt(int number) {
  was_interrupted = true;
  for (std::size_t i = 0; i < interrupting_signals.size(); ++i) {
    if (interrupting_signals[i] == number) ::sigaction(number, earlier_actions + i, nullptr);
  }
}

}  // namespace

Interrupts::Interrupts() {
  was_interrupted = false;
  earlier_actions = earlier_.data();
  struct sigaction noting {};
  noting.sa_handler = note_interrupt;
  noting.sa_flags = SA_RESTART;
  for (std::size_t i = 0; i < earlier_.size(); ++i) {
    ::sigaction(interrupting_signals[i], nullptr, &earlier_[i]);
    const bool is_under_nohup = earlier_[i].sa_handler == SIG_IGN;
    if (!is_under_nohup) ::sigaction(interrupting_signals[i], &noting, nullptr);
  }
}

Interrupts::~Interrupts() {
  for (std::size_t i = 0; i < earlier_.size(); ++i) {
    ::sigaction(interrupting_signals[i], &earlier_[i], nullptr);
  }
}

bool Interrupts::arrived() const { return was_interrupted; }

}  // namespace step5::certify
