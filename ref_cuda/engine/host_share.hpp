// In a decode step the host multiplies some of the NVFP4 experts that the device lacks, while the
// link carries the others. Both give the same bits, so the split can follow the two speeds.
#pragma once

#include "ref_cuda/memory/expert_cache.hpp"
#include "ref_cuda/memory/tensor.hpp"

namespace step5::cuda {

class HostShare {
 public:
  explicit HostShare(const Stream& stream) : stream_(stream) {}

  /// Fills `y`, for one row whose slots chose the experts `ids`. `multiply` is as for
  /// ExpertCache::for_each_wave().
  void multiply_row(ExpertCache& cache, const ExpertStack& stack, const Tensor& x,
                    std::span<const int> ids, const Tensor& y,
                    const std::function<void(const kernels::Matrices&)>& multiply);

  Index multiplied() const { return multiplied_; }

 private:
  /// Two projections read one input, and a second download would wait for the first one's experts.
  const Rows& on_host(const Tensor& x);

  const Stream& stream_;
  double share_ = 0.4;  // of the misses; only where the search starts
  double owed_ = 0;     // the fraction of a miss that earlier calls left to the host
  Index multiplied_ = 0;

  Memory known_input_;
  Rows input_;
};

}  // namespace step5::cuda
