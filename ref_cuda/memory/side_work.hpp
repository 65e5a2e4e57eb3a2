// Work for the host's threads that is done while experts are staged.
#pragma once

#include <functional>

#include "ref_cpu/base/index.hpp"

namespace step5::cuda {

/// Staging is bound by memory and this work by arithmetic, so together they take less than in turn.
class SideWork {
 public:
  SideWork() = default;
  /// Every thread calls `share` once, some later than others.
  explicit SideWork(std::function<void()> share) : share_(std::move(share)) {}

  /// parallel_for(count, body), with the side work beside it unless that has been done. Enough
  /// threads begin with `body` that what it sends arrives before the side work ends.
  void do_among(Index count, const std::function<void(Index)>& body);
  void do_beside(const std::function<void()>& body) {
    do_among(1, [&](Index) { body(); });
  }
  void finish() { do_among(0, {}); }

 private:
  std::function<void()> share_;
};

}  // namespace step5::cuda
