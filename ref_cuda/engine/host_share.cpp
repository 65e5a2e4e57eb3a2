#include "ref_cuda/engine/host_share.hpp"

#include <algorithm>
#include <chrono>
#include <cmath>
#include <utility>

#include "ref_cpu/base/parallel.hpp"

namespace step5::cuda {

int ShareSearch::next() {
  constexpr Index period = 16;
  const Index phase = ++calls_ % period;
  return std::clamp(best_ + (phase == 0 ? 1 : phase == period / 2 ? -1 : 0), 0, whole);
}

void ShareSearch::report(int share, double seconds_per_miss) {
  double& mean = seconds_.at(share);
  // A thread that lost its core for a while says nothing about the share.
  mean =
      mean == 0 ? seconds_per_miss : std::lerp(mean, std::min(seconds_per_miss, 1.5 * mean), 0.1);
  if (mean < seconds_.at(best_)) best_ = share;
}

void HostShare::fetch(const Tensor& x, const Tensor& ids, Index result_bytes) {
  const Index ids_offset = round_up(x.row_bytes(), chunk_bytes);
  if (const Index bytes = std::max(ids_offset + ids.row_bytes(), result_bytes);
      bytes > pinned_bytes_) {
    pinned_ = stream_.allocate_on_host(bytes);
    pinned_bytes_ = bytes;
  }
  stream_.copy(pinned_, x.typed(DType::bf16), x.row_bytes());
  stream_.copy(pinned_.from(ids_offset), ids.typed(DType::i32), ids.row_bytes());
  stream_.wait();
  input_.resize(x.width);
  decode_floats(DType::bf16, pinned_.as(), input_);
  const int* first = pinned_.from(ids_offset).as<int>();
  ids_.assign(first, first + ids.width);
}

void HostShare::send(const cpu::Nvfp4Experts& done, std::span<const Index> slots,
                     const Tensor& y) const {
  const Index bytes = y.row_bytes() / std::ssize(ids_);
  parallel_for(std::ssize(slots), [&](Index i) {
    encode_floats(DType::bf16, done.output(i), pinned_.as() + slots[i] * bytes);
  });
  Index run = 0;  // of neighbouring slots, which one copy takes
  for (Index i = 0; i < std::ssize(slots); ++i) {
    ++run;
    if (i + 1 < std::ssize(slots) && slots[i + 1] == slots[i] + 1) continue;
    const Index offset = (slots[i] + 1 - run) * bytes;
    stream_.copy(y.memory.from(offset), pinned_.from(offset), std::exchange(run, 0) * bytes);
  }
}

void HostShare::run_row(ExpertCache& cache, const cpu::ExpertMlp& mlp, const Tensor& x,
                        const Tensor& ids, const Tensor& y, const ExpertCache::Multiply& multiply) {
  fetch(x, ids, y.row_bytes());
  const auto start = std::chrono::steady_clock::now();
  const std::array stacks{&mlp.gate, &mlp.up, &mlp.down};
  // Until the cache is full, every expert is worth its place there.
  const auto is_miss = [&](int expert) {
    return cache.is_full(stacks) && cache.missing(stacks, expert) == std::ssize(stacks);
  };
  const Index misses = std::ranges::count_if(ids_, is_miss);
  const int share = search_.next();
  const Index wanted = (misses * share + ShareSearch::whole / 2) / ShareSearch::whole;

  std::vector<int> for_device;
  std::vector<int> for_host;
  std::vector<Index> host_slots;
  for (Index slot = 0; slot < std::ssize(ids_); ++slot) {
    const bool stays = std::ssize(for_host) < wanted && is_miss(ids_[slot]);
    (stays ? for_host : for_device).push_back(ids_[slot]);
    if (stays) host_slots.push_back(slot);
  }

  cpu::Nvfp4Experts experts(cpu::default_kernel(), mlp, input_, for_host);
  SideWork work = for_host.empty() ? SideWork() : SideWork([&] { experts.work(); });
  cache.for_each_wave(stacks, for_device, multiply, work);
  work.finish();
  send(experts, host_slots, y);
  cache.count_misses(std::ssize(stacks) * std::ssize(for_host));
  multiplied_ += std::ssize(stacks) * std::ssize(for_host);
  if (misses == 0) return;
  cache.wait_for_link();
  const std::chrono::duration<double> taken = std::chrono::steady_clock::now() - start;
  search_.report(share, taken.count() / static_cast<double>(misses));
}

}  // namespace step5::cuda
