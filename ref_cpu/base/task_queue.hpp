#pragma once

#include <atomic>
#include <exception>
#include <functional>
#include <mutex>

#include "ref_cpu/base/index.hpp"

namespace step5 {

/// Hands out tasks 0 … count − 1 in order, to threads that may join at any time. Each thread holds
/// its next task while it does one, so it can fetch that one's data meanwhile.
class TaskQueue {
 public:
  /// `next` is `count` or more if the thread has no other.
  using Body = std::function<void(Index task, Index next)>;

  TaskQueue(Index count, Body body) : count_(count), body_(std::move(body)) {}

  /// Does tasks until none is left to begin.
  void drain();
  /// Lets a task wait for what earlier ones do. False if some task has thrown instead.
  bool wait_for_zero(const std::atomic<Index>& counter) const;
  /// After all threads are done: throws what the first task that failed threw.
  void rethrow() const;

 private:
  Index count_;
  Body body_;
  std::atomic<Index> next_ = 0;

  std::atomic<Index> failed_at_ = INT64_MAX;
  std::exception_ptr failure_;
  std::mutex failure_mutex_;
};

}  // namespace step5
