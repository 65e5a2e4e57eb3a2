// Brings experts from the host to the device, beside the kernels.
#pragma once

#include <deque>

#include "ref_cuda/cuda.hpp"
#include "ref_cuda/memory/event.hpp"
#include "ref_cuda/memory/layout.hpp"
#include "ref_cuda/memory/stream.hpp"

namespace step5::cuda {

struct Delivery {
  Index matrix;
  std::byte* to;
};

class Courier {
 public:
  /// The layouts' sources must outlive the courier. With Transfer::pinned, an EnvironmentError if
  /// they cannot be pinned.
  Courier(const Stream& stream, std::span<const MatrixLayout> layouts, Transfer transfer);

  /// Later deliveries wait for the event.
  void wait_for(const Event& event);
  /// Starts to fill the places, and makes the stream's later work wait for them. Returns the bytes
  /// that leave the host.
  Index deliver(const MatrixLayout& layout, std::span<const Delivery> deliveries);

  bool is_pinned() const { return !pinned_.empty(); }

 private:
  struct Stage {
    Memory buffer;
    Event emptied;
  };

  struct Unregister {
    void operator()(std::byte* start) const { cudaHostUnregister(start); }
  };

  /// Empty on success, and otherwise the reason.
  std::string pin(std::span<const MatrixLayout> layouts, Index most_bytes);
  Index deliver_directly(const MatrixLayout& layout, std::span<const Delivery> deliveries);
  Index deliver_through_ring(const MatrixLayout& layout, std::span<const Delivery> deliveries);

  const Stream& stream_;
  std::vector<std::unique_ptr<std::byte, Unregister>> pinned_;
  Index stage_bytes_ = 0;
  std::deque<Stage> ring_;  // the one that was filled longest ago comes first
  Event delivered_;
  OwnedStream copies_ = new_stream();  // last, so that they end before their sources go
};

}  // namespace step5::cuda
