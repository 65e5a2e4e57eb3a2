// Experts that do not all fit on the device. A slot holds one projection of one expert.
#pragma once

#include <array>
#include <map>
#include <unordered_map>

#include "ref_cuda/memory/expert_copier.hpp"
#include "ref_cuda/memory/slots.hpp"

namespace step5::cuda {

struct CacheLimits {
  Index bytes;
  Index slots;  ///< for each format
};

class ExpertCache {
 public:
  /// Serves these stacks. Formats get slots in proportion to their experts, and at least one.
  ExpertCache(const Stream& stream, StagingRing& ring, std::span<const ExpertStack> stacks,
              CacheLimits limits, Transfer transfer, ExpertTraffic& traffic);
  ExpertCache(const ExpertCache&) = delete;
  ExpertCache& operator=(const ExpertCache&) = delete;

  /// Empties it, too.
  void resize(CacheLimits limits);

  /// The projections that a wave brings of each expert. They have one format.
  using Stacks = std::span<const ExpertStack* const>;
  /// Gets the matrices of each stack, with Matrices::scales left null.
  using Multiply = std::function<void(std::span<const kernels::Matrices>)>;
  static constexpr Index most_stacks = 3;

  /// Whether there are slots for one expert.
  bool can_serve(Stacks stacks) const;
  /// Has `multiply` queue its work for all of the distinct `experts`, a wave of them at a time:
  /// first those that are present, then the others as they arrive. `meanwhile` is done beside the
  /// first wave, and any thread may call `multiply`.
  void for_each_wave(Stacks stacks, std::span<const int> experts, const Multiply& multiply,
                     SideWork& meanwhile);

  /// How many of the expert's matrices are absent.
  Index missing(Stacks stacks, int expert) const;
  bool is_full(Stacks stacks) const { return shelves_.at(format_of(stacks)).slots.is_full(); }
  void wait_for_link() const { copier_.wait(); }
  /// For those that were never asked of it.
  void count_misses(Index misses) { traffic_.misses += misses; }

 private:
  /// The slots of one format.
  struct Shelf {
    Index slot_bytes;
    LruSlots slots;
    Memory memory;
    std::vector<Index> last_wave;  // that read each slot
  };

  /// Waves are numbered from 1. Each takes over the event of one that has ended.
  const Event& end_of(Index wave) const { return wave_ends_.at(wave % wave_ends_.size()); }
  Index index_of(const ExpertStack* stack) const {
    return stack_named_.at(stack->values.spec.name);
  }
  kernels::WeightFormat format_of(Stacks stacks) const {
    return layouts_[index_of(stacks.front())].format;
  }
  void run_wave(Stacks stacks, std::span<const int> experts, const Multiply& multiply,
                SideWork& meanwhile);

  const Stream& stream_;
  ExpertTraffic& traffic_;
  std::vector<MatrixLayout> layouts_;
  std::unordered_map<std::string, Index> stack_named_;
  std::map<kernels::WeightFormat, Shelf> shelves_;
  std::array<Event, 64> wave_ends_;
  Index table_bytes_;
  Memory tables_;  // on the host: for each event and stack, the slot of each expert
  Index waves_ = 0;
  ExpertCopier copier_;  // last, so that its copies end before the shelves go
};

}  // namespace step5::cuda
