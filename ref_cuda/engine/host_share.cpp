#include "ref_cuda/engine/host_share.hpp"

#include <algorithm>
#include <chrono>
#include <cmath>

#include "ref_cpu/model/dispatch.hpp"
#include "ref_cpu/vector/nvfp4_product.hpp"

namespace step5::cuda {

int ShareSearch::next() {
  constexpr Index period = 16;  // no multiple of a layer's three products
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

const Rows& HostShare::on_host(const Tensor& x) {
  if (x.memory.as() != known_input_.as()) {
    known_input_ = {};
    input_ = download(stream_, x);
    known_input_ = x.memory;
  }
  return input_;
}

void HostShare::multiply_row(ExpertCache& cache, const ExpertStack& stack, const Tensor& x,
                             std::span<const int> ids, const Tensor& y,
                             const std::function<void(const kernels::Matrices&)>& multiply) {
  const auto would_evict = [&](int expert) { return cache.would_evict(stack, expert); };
  const Index misses = std::ranges::count_if(ids, would_evict);
  const int share = search_.next();
  const Index for_host = (misses * share + ShareSearch::whole / 2) / ShareSearch::whole;

  std::vector<int> for_device;
  std::vector<Index> host_slots;
  for (Index slot = 0; slot < std::ssize(ids); ++slot) {
    if (std::ssize(host_slots) < for_host && would_evict(ids[slot])) {
      host_slots.push_back(slot);
    } else {
      for_device.push_back(ids[slot]);
    }
  }

  if (misses > 0) on_host(x);  // not timed, as it waits for the device
  const auto start = std::chrono::steady_clock::now();
  const Index outputs = stack.outputs();
  std::vector<float> results(y.width);
  std::vector<cpu::Nvfp4Product> products;
  products.reserve(host_slots.size());
  for (const Index slot : host_slots) {
    products.emplace_back(cpu::default_kernel(), stack.values, ids[slot],
                          input_of(on_host(x), {0, slot}, stack.inputs()),
                          part(std::span(results), slot, outputs));
  }
  const Index parts = products.empty() ? 0 : products.front().parts();
  SideWork work(std::ssize(products) * parts,
                [&](Index task) { products[task / parts].compute(task % parts); });
  cache.for_each_wave(stack, for_device, multiply, work);
  work.finish();
  cache.count_misses(std::ssize(products));
  multiplied_ += std::ssize(products);
  if (misses > 0) {
    cache.wait_for_link();
    const std::chrono::duration<double> taken = std::chrono::steady_clock::now() - start;
    search_.report(share, taken.count() / static_cast<double>(misses));
  }

  std::vector<std::byte> codes(outputs * sizeof(Bf16));
  for (const Index slot : host_slots) {
    encode_floats(DType::bf16, part(std::span(results), slot, outputs), codes.data());
    stream_.write(y.memory.from(slot * std::ssize(codes)), codes);
  }
}

}  // namespace step5::cuda
