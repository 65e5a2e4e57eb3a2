// Work for the host's threads that is done while experts are staged.
#pragma once

#include <functional>

#include "ref_cpu/base/index.hpp"

namespace step5::cuda {

/// Staging is bound by memory and this work by arithmetic, so together they take less than in turn.
class SideWork {
 public:
  SideWork() = default;
  SideWork(Index tasks, std::function<void(Index)> task) : tasks_(tasks), task_(std::move(task)) {}

  /// parallel_for(count, body), with the side work among its calls unless that has been done. The
  /// first `urgent` calls come before any of it, and the others early enough that what they send
  /// arrives as it ends.
  void do_among(Index count, Index urgent, const std::function<void(Index)>& body);
  void do_beside(const std::function<void()>& body) {
    do_among(1, 1, [&](Index) { body(); });
  }
  void finish() { do_among(0, 0, {}); }

 private:
  Index tasks_ = 0;
  std::function<void(Index)> task_;
};

}  // namespace step5::cuda
