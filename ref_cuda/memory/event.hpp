#pragma once

#include "ref_cuda/kernels/types.hpp"

namespace step5::cuda {

/// A point in a stream's work. One that was never recorded counts as passed.
class Event {
 public:
  enum class Timed { no, yes };

  explicit Event(Timed timed = Timed::no) {
    cudaEvent_t event = nullptr;
    check(cudaEventCreateWithFlags(&event, timed == Timed::yes ? 0 : cudaEventDisableTiming),
          "creating an event");
    event_.reset(event);
  }

  void record(cudaStream_t stream) const {
    check(cudaEventRecord(event_.get(), stream), "recording an event");
  }

  /// The stream's later work waits until the event has passed.
  void hold_back(cudaStream_t stream) const {
    check(cudaStreamWaitEvent(stream, event_.get()), "ordering streams");
  }

  void wait() const { check(cudaEventSynchronize(event_.get()), "waiting for the device"); }

  /// Waits for this event. Both must be timed.
  double seconds_since(const Event& start) const {
    wait();
    float milliseconds = 0;
    check(cudaEventElapsedTime(&milliseconds, start.event_.get(), event_.get()), "reading a clock");
    return milliseconds / 1e3;
  }

 private:
  struct Destroy {
    void operator()(cudaEvent_t event) const { cudaEventDestroy(event); }
  };

  std::unique_ptr<CUevent_st, Destroy> event_;
};

}  // namespace step5::cuda
