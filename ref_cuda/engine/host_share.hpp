// In a decode step the host multiplies some of the NVFP4 experts that the device lacks, while the
// link carries the others. Both give the same bits, so the split can follow the two speeds.
#pragma once

#include "ref_cuda/memory/expert_cache.hpp"
#include "ref_cuda/memory/tensor.hpp"

namespace step5::cuda {

/// Finds by trial how many eighths of the misses the host should take. Staging costs the host time
/// too, so a busy link need not be the fastest way.
class ShareSearch {
 public:
  static constexpr int whole = 8;

  /// Mostly the best so far, and now and then one of its neighbours.
  int next();
  void report(int share, double seconds_per_miss);

 private:
  std::array<double, whole + 1> seconds_{};  // running means; 0 until tried
  int best_ = whole / 2;
  Index calls_ = 0;
};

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
  ShareSearch search_;
  Index multiplied_ = 0;

  Memory known_input_;
  Rows input_;
};

}  // namespace step5::cuda
