#pragma once

#include <unordered_map>
#include <vector>

#include "ref_cuda/kernels/types.hpp"

namespace step5::cuda {

/// Device memory for one stream, within a budget. A block may be given back as soon as the work on
/// it is queued.
class Pool {
 public:
  Pool(cudaStream_t stream, Index budget);
  Pool(const Pool&) = delete;
  Pool& operator=(const Pool&) = delete;
  ~Pool();

  /// An EnvironmentError when the budget or the device has too little.
  std::byte* take(Index bytes);
  void give_back(std::byte* block, Index bytes);

  /// What take() could still give without passing the budget.
  Index room() const { return budget_ - taken_; }
  /// The most that the driver has ever set aside for this pool.
  Index peak_bytes() const;

 private:
  struct Destroy {
    void operator()(cudaMemPool_t pool) const { cudaMemPoolDestroy(pool); }
  };

  void free_spares();

  cudaStream_t stream_;
  Index budget_;
  Index taken_ = 0;
  std::unique_ptr<CUmemPoolHandle_st, Destroy> pool_;
  /// Small blocks by size. A decode step reuses them, and so asks the driver for no memory.
  std::unordered_map<Index, std::vector<std::byte*>> spares_;
  Index spare_bytes_ = 0;
};

constexpr Index mebibyte = Index{1} << 20;

Index free_device_bytes();

}  // namespace step5::cuda
