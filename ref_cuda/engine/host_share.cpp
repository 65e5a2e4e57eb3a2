#include "ref_cuda/engine/host_share.hpp"

#include <algorithm>

#include "ref_cpu/model/dispatch.hpp"
#include "ref_cpu/vector/nvfp4_product.hpp"

namespace step5::cuda {
namespace {

/// A token of the release has 264 products, so the share settles within the first.
constexpr double share_step = 0.005;

}  // namespace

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
  owed_ += share_ * static_cast<double>(misses);

  std::vector<int> for_device;
  std::vector<Index> host_slots;
  for (Index slot = 0; slot < std::ssize(ids); ++slot) {
    if (owed_ >= 1 && would_evict(ids[slot])) {
      owed_ -= 1;
      host_slots.push_back(slot);
    } else {
      for_device.push_back(ids[slot]);
    }
  }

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
  if (misses > 0)
    share_ = std::clamp(share_ + (cache.is_link_idle() ? -share_step : share_step), 0.0, 1.0);

  std::vector<std::byte> codes(outputs * sizeof(Bf16));
  for (const Index slot : host_slots) {
    encode_floats(DType::bf16, part(std::span(results), slot, outputs), codes.data());
    stream_.write(y.memory.from(slot * std::ssize(codes)), codes);
  }
}

}  // namespace step5::cuda
