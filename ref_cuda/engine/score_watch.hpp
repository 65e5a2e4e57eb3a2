#pragma once

#include <string>
#include <vector>

#include "ref_cpu/model/taps.hpp"
#include "ref_cuda/memory/stream.hpp"

namespace step5::cuda {

/// Turns a score that is not finite into the CPU's error, without stopping the device to look.
class ScoreWatch {
 public:
  explicit ScoreWatch(const Stream& stream);

  /// Forgets all checks so far.
  void reset();
  /// Names the checks that follow.
  void enter(TapId tap) { current_ = tap; }
  /// For a kernel to check its scores with.
  Alarm arm();

  /// Waits for the device, and throws the InputError of the first check that failed. Given a
  /// model's name, the message starts with it and the tap's.
  void raise(const std::string& model_name = "");

 private:
  const Stream& stream_;
  Memory word_;
  Memory word_on_host_;
  bool may_be_set_ = true;
  TapId current_;
  std::vector<TapId> checks_;
};

}  // namespace step5::cuda
