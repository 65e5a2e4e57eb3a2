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
      tables_(stream.allocate_on_host(std::ssize(wave_ends_) * most_stacks * table_bytes_)),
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

bool ExpertCache::can_serve(Stacks stacks) const {
  return shelves_.at(format_of(stacks)).slots.size() >= std::ssize(stacks);
}

Index ExpertCache::missing(Stacks stacks, int expert) const {
  return std::ranges::count_if(stacks, [&](const ExpertStack* stack) {
    const Index index = index_of(stack);
    const MatrixLayout& layout = layouts_[index];
    return !shelves_.at(layout.format).slots.holds(index * layout.count + expert);
  });
}

void ExpertCache::for_each_wave(Stacks stacks, std::span<const int> experts,
                                const Multiply& multiply, SideWork& meanwhile) {
  LruSlots& slots = shelves_.at(format_of(stacks)).slots;
  std::vector<int> order(experts.begin(), experts.end());
  std::stable_partition(order.begin(), order.end(),
                        [&](int expert) { return missing(stacks, expert) == 0; });

  // With half of the slots, a wave can arrive while the one before it is read.
  const Index wave = std::clamp<Index>(slots.size() / 2 / std::ssize(stacks), 1, largest_wave);
  try {
    for (Index done = 0; done < std::ssize(order); done += wave) {
      run_wave(stacks, std::span(order).subspan(done, std::min(wave, std::ssize(order) - done)),
               multiply, meanwhile);
    }
  } catch (...) {
    slots.forget_all();  // some may have been promised and never filled
    throw;
  }
}

void ExpertCache::run_wave(Stacks stacks, std::span<const int> experts, const Multiply& multiply,
                           SideWork& meanwhile) {
  Shelf& shelf = shelves_.at(format_of(stacks));
  const Index wave = ++waves_;
  end_of(wave).wait();  // of the wave that had these tables before
  const Memory host_tables =
      tables_.from(wave % std::ssize(wave_ends_) * most_stacks * table_bytes_);
  const Memory tables = stream_.allocate(std::ssize(stacks) * table_bytes_);
  std::vector<kernels::Matrices> matrices;
  std::vector<Delivery> absent;
  Index last_reader = 0;
  for (const ExpertStack* stack : stacks) {
    const Index index = index_of(stack);
    const MatrixLayout& layout = layouts_[index];
    const Index table = std::ssize(matrices) * table_bytes_;
    matrices.push_back(layout.at(shelf.memory.as(), shelf.slots.size(), shelf.slot_bytes));
    matrices.back().slots = tables.from(table).as<int>();
    const std::span slot_of(host_tables.from(table).as<int>(), table_bytes_ / sizeof(int));
    std::ranges::fill(slot_of, -1);
    for (const int expert : experts) {
      const Index key = index * layout.count + expert;
      const bool present = shelf.slots.holds(key);
      const Index slot = shelf.slots.use(key);
      ++(present ? traffic_.hits : traffic_.misses);
      if (!present) {
        absent.push_back({&layout, expert, shelf.memory.as() + slot * shelf.slot_bytes});
        traffic_.bytes += copied_bytes(layout);
        last_reader = std::max(last_reader, shelf.last_wave[slot]);
      }
      slot_of[expert] = static_cast<int>(slot);
      shelf.last_wave[slot] = wave;
    }
  }

  if (last_reader > std::max<Index>(wave - std::ssize(wave_ends_), 0))
    copier_.wait_for(end_of(last_reader));
  copier_.deliver(absent, meanwhile, [&] {
    stream_.copy(tables, host_tables, std::ssize(stacks) * table_bytes_);
    multiply(matrices);
    end_of(wave).record(stream_.queue().stream);
  });
}

}  // namespace step5::cuda
