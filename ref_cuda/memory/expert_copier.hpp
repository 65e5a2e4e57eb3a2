// Brings experts from the host to the device, beside the kernels.
#pragma once

#include "ref_cuda/cuda.hpp"
#include "ref_cuda/memory/staging.hpp"

namespace step5::cuda {

class ExpertCopier {
 public:
  /// The layouts' sources and the ring must outlive the copier, and no other may have the ring.
  /// With Transfer::pinned, an EnvironmentError if the sources cannot be pinned.
  ExpertCopier(const Stream& stream, StagingRing& ring, std::span<const MatrixLayout> layouts,
               Transfer transfer);

  /// Later deliveries wait for the event.
  void wait_for(const Event& event);
  /// Starts to fill the places, and calls `use` once the stream's later work waits for them. The
  /// matrices have one format.
  void deliver(std::span<const Delivery> deliveries, SideWork& meanwhile,
               const std::function<void()>& use);
  void wait() const { delivered_.wait(); }

  bool is_pinned() const { return !pinned_.empty(); }

 private:
  struct Unregister {
    void operator()(std::byte* start) const { cudaHostUnregister(start); }
  };

  /// Empty on success, and otherwise the reason.
  std::string pin(std::span<const MatrixLayout> layouts, Index most_bytes);
  void deliver_directly(std::span<const Delivery> deliveries);

  const Stream& stream_;
  StagingRing& ring_;
  std::vector<std::unique_ptr<std::byte, Unregister>> pinned_;
  Event delivered_;
  OwnedStream copies_ = new_stream();  // last, so that they end before their sources go
};

}  // namespace step5::cuda
