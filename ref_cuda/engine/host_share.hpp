// In a decode step the host multiplies some of the NVFP4 experts that the device lacks, while the
// link carries the others. Both give the same bits, so the split can follow the two speeds.
#pragma once

#include "ref_cpu/vector/nvfp4_experts.hpp"
#include "ref_cuda/memory/expert_cache.hpp"
#include "ref_cuda/memory/tensor.hpp"

namespace step5::cuda {

/// Finds by trial how many eighths of the misses the host should take. Staging costs the host time
/// too, so a busy link need not be the fastest way. Where the host is best left with all, the
/// trials of seven eighths still bring the device new experts.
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

  /// Fills `y`, for the row `x` whose slots chose the experts `ids`. `multiply` queues the device's
  /// part, as for ExpertCache::for_each_wave(), and gets gate, up and down. It waits for the device
  /// first.
  void run_row(ExpertCache& cache, const cpu::ExpertMlp& mlp, const Tensor& x, const Tensor& ids,
               const Tensor& y, const ExpertCache::Multiply& multiply);

  /// How many matrices the host has multiplied.
  Index multiplied() const { return multiplied_; }

 private:
  void fetch(const Tensor& x, const Tensor& ids, Index result_bytes);
  void send(const cpu::Nvfp4Experts& done, std::span<const Index> slots, const Tensor& y) const;

  const Stream& stream_;
  ShareSearch search_;
  Index multiplied_ = 0;

  std::vector<float> input_;
  std::vector<int> ids_;
  Memory pinned_;  // holds the input and the ids, and then the results
  Index pinned_bytes_ = 0;
};

}  // namespace step5::cuda
