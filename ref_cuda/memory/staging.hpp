// The way to the device for experts that cannot be pinned where they lie.
#pragma once

#include <deque>

#include "ref_cuda/memory/event.hpp"
#include "ref_cuda/memory/layout.hpp"
#include "ref_cuda/memory/side_work.hpp"
#include "ref_cuda/memory/stream.hpp"

namespace step5::cuda {

struct Delivery {
  const MatrixLayout* layout;
  Index matrix;
  std::byte* to;
};

/// Pinned buffers of one matrix each. They are slow to get, so one ring serves layer after layer.
class StagingRing {
 public:
  explicit StagingRing(const Stream& stream) : stream_(stream) {}

  /// Makes room for matrices of this size. No copy may be under way.
  void widen_to(Index bytes);
  /// Queues the copies on `copies`, which must have ended before the ring goes. The thread that
  /// queues the last one calls `then`.
  void send(std::span<const Delivery> deliveries, cudaStream_t copies, SideWork& meanwhile,
            const std::function<void()>& then);

 private:
  struct Stage {
    Memory buffer;
    Event emptied;
  };

  /// Puts a stage that is free at the ring's end.
  void claim_stage();
  void send_at_once(std::span<const Delivery> deliveries, cudaStream_t copies, SideWork& meanwhile,
                    const std::function<void()>& then);

  const Stream& stream_;
  Index stage_bytes_ = 0;
  std::deque<Stage> stages_;  // the one that was filled longest ago comes first
};

}  // namespace step5::cuda
