#pragma once

#include <map>

#include "ref_cpu/model/graph.hpp"
#include "ref_cuda/memory/history.hpp"
#include "ref_cuda/memory/plan.hpp"

namespace step5::cuda {

/// A tap that a later op looks back on.
struct CachedTap {
  TapId tap;
  Reach reach;
  Index tokens_per_row;
};

/// The histories of one sequence, and where they are kept.
class Caches {
 public:
  using Histories = std::map<TapId, History>;

  Caches(const Stream& stream, const Config& config) : stream_(stream), config_(config) {}

  /// For the passes from now on.
  void follow(const MemoryPlan& plan) { plan_ = plan; }
  void clear() { histories_.clear(); }
  /// Forgets the tokens from `position` on.
  void cut(Index position);
  Histories copy() const { return copy_of(histories_); }
  void set(const Histories& saved);

  /// Where the next rows of `history` can be written directly; nothing if they must be appended.
  std::optional<Tensor> reserve(const CachedTap& history, const Places& places, Index width);
  void append(const CachedTap& history, const Tensor& latest);
  /// All rows, for a pass of `queries` to read.
  Tensor read(const CachedTap& history, Index queries);

  /// The most that has been in host memory.
  Index peak_host_bytes() const { return peak_host_bytes_; }

 private:
  History::Keeping keeping(const CachedTap& history, const Places& latest) const;
  Histories copy_of(Histories histories) const;

  const Stream& stream_;
  const Config& config_;
  Histories histories_;
  MemoryPlan plan_;
  Index peak_host_bytes_ = 0;
};

}  // namespace step5::cuda
