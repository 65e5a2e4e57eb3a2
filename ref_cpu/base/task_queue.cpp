#include "ref_cpu/base/task_queue.hpp"

#include <thread>

namespace step5 {

void TaskQueue::drain() {
  for (Index task = next_++; task < count_;) {
    const Index next = next_++;
    try {
      body_(task, next);
    } catch (...) {
      const std::scoped_lock lock(failure_mutex_);
      if (task < failed_at_) {
        failed_at_ = task;
        failure_ = std::current_exception();
      }
    }
    task = next;
  }
}

bool TaskQueue::wait_for_zero(const std::atomic<Index>& counter) const {
  // Waits last microseconds, far less than waking a thread takes.
  while (counter != 0) {
    if (failed_at_ < count_) return false;
    std::this_thread::yield();
  }
  return true;
}

void TaskQueue::rethrow() const {
  if (failure_) std::rethrow_exception(failure_);
}

}  // namespace step5
