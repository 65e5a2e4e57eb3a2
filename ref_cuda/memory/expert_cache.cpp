#include "ref_cuda/memory/expert_cache.hpp"

namespace step5::cuda {
namespace {

/// A long pass multiplies one wave while the next is on its way.
constexpr Index largest_wave = 64;

}  // namespace

ExpertCache::ExpertCache(const Stream& stream, StagingRing& ring,
                         std::span<const ExpertStack> stacks, CacheLimits limits, Transfer transfer,
                         ExpertTraffic& traffic)
    : stream_(stream),
      traffic_(traffic),
      layouts_(stacks.begin(), stacks.end()),
      table_bytes_(round_up(layouts_.front().count * size_of(DType::i32), chunk_bytes)),
      tables_(stream.allocate_on_host(std::ssize(wave_ends_) * table_bytes_)),
      copier_(stream, ring, layouts_, transfer) {
  for (const MatrixLayout& layout : layouts_) {
    stack_named_.emplace(layout.weight.spec.name, std::ssize(stack_named_));
  }
  traffic_.pinned = copier_.is_pinned();
  resize(limits);
}

void ExpertCache::resize(CacheLimits limits) {
  struct Demand {
    Index matrices = 0;
    Index slot_bytes = 0;
  };
  std::map<kernels::WeightFormat, Demand> demands;
  for (const MatrixLayout& layout : layouts_) {
    Demand& demand = demands[layout.format];
    demand = {demand.matrices + layout.count, std::max(demand.slot_bytes, layout.bytes)};
  }
  double all_bytes = 0;
  for (const auto& [format, demand] : demands) {
    all_bytes += static_cast<double>(demand.matrices * demand.slot_bytes);
  }

  const double share = std::min(static_cast<double>(limits.bytes) / all_bytes, 1.0);
  shelves_.clear();
  traffic_.slots = 0;
  for (const auto& [format, demand] : demands) {
    const auto affordable = static_cast<Index>(share * static_cast<double>(demand.matrices));
    const Index slots = std::clamp<Index>(affordable, 1, limits.slots);
    shelves_.emplace(format,
                     Shelf{demand.slot_bytes, LruSlots(slots),
                           stream_.allocate(slots * demand.slot_bytes), std::vector<Index>(slots)});
    traffic_.slots += slots;
  }
  stream_.wait();  // the copier's stream does not know when the memory's last owner is done
}

bool ExpertCache::would_evict(const ExpertStack& stack, int expert) const {
  const Index index = stack_named_.at(stack.values.spec.name);
  const LruSlots& slots = shelves_.at(layouts_[index].format).slots;
  return slots.is_full() && !slots.holds(index * layouts_[index].count + expert);
}

void ExpertCache::for_each_wave(const ExpertStack& stack, std::span<const int> experts,
                                const std::function<void(const kernels::Matrices&)>& multiply,
                                SideWork& meanwhile) {
  const Index index = stack_named_.at(stack.values.spec.name);
  const MatrixLayout& layout = layouts_[index];
  LruSlots& slots = shelves_.at(layout.format).slots;
  std::vector<int> order(experts.begin(), experts.end());
  std::stable_partition(order.begin(), order.end(),
                        [&](int expert) { return slots.holds(index * layout.count + expert); });

  // With half of the slots, a wave can arrive while the one before it is read.
  const Index wave = std::clamp<Index>(slots.size() / 2, 1, largest_wave);
  try {
    for (Index done = 0; done < std::ssize(order); done += wave) {
      run_wave(index, std::span(order).subspan(done, std::min(wave, std::ssize(order) - done)),
               multiply, meanwhile);
    }
  } catch (...) {
    slots.forget_all();  // some may have been promised and never filled
    throw;
  }
}

void ExpertCache::run_wave(Index stack, std::span<const int> experts,
                           const std::function<void(const kernels::Matrices&)>& multiply,
                           SideWork& meanwhile) {
  const MatrixLayout& layout = layouts_[stack];
  Shelf& shelf = shelves_.at(layout.format);
  const Index wave = ++waves_;
  end_of(wave).wait();  // of the wave that had this table before
  const Memory host_table = tables_.from(wave % std::ssize(wave_ends_) * table_bytes_);
  const std::span slot_of(host_table.as<int>(), table_bytes_ / sizeof(int));
  std::ranges::fill(slot_of, -1);
  std::vector<Delivery> missing;
  Index last_reader = 0;
  for (const int expert : experts) {
    const Index key = stack * layout.count + expert;
    const bool present = shelf.slots.holds(key);
    const Index slot = shelf.slots.use(key);
    if (!present) {
      missing.push_back({expert, shelf.memory.as() + slot * shelf.slot_bytes});
      last_reader = std::max(last_reader, shelf.last_wave[slot]);
    }
    slot_of[expert] = static_cast<int>(slot);
    shelf.last_wave[slot] = wave;
  }
  traffic_.hits += std::ssize(experts) - std::ssize(missing);
  traffic_.misses += std::ssize(missing);
  traffic_.bytes += std::ssize(missing) * copied_bytes(layout);

  if (last_reader > std::max<Index>(wave - std::ssize(wave_ends_), 0))
    copier_.wait_for(end_of(last_reader));
  const Memory table = stream_.allocate(table_bytes_);
  stream_.copy(table, host_table, table_bytes_);
  copier_.deliver(layout, missing, meanwhile, [&] {
    kernels::Matrices matrices = layout.at(shelf.memory.as(), shelf.slots.size(), shelf.slot_bytes);
    matrices.slots = table.as<int>();
    multiply(matrices);
    end_of(wave).record(stream_.queue().stream);
  });
}

}  // namespace step5::cuda
