#include "ref_cpu/vector/nvfp4_product.hpp"

#include <algorithm>

#include "ref_cpu/base/parallel.hpp"
#include "ref_cpu/base/task_queue.hpp"
#include "ref_cpu/formats/numbers.hpp"

namespace step5::cpu {

Nvfp4Product::Nvfp4Product(const PanelKernel& kernel, const Weight& weight, Index matrix,
                           std::span<float> y)
    : kernel_(kernel),
      weight_(weight),
      first_row_(matrix * std::ssize(y)),
      y_(y),
      global_scale_(weight.global_scale(matrix)) {
  const Nvfp4Tensors stored = nvfp4_tensors(weight.spec);
  codes_ = weight.source->read(stored.codes, first_row_, std::ssize(y));
  block_scales_ = weight.source->read(stored.block_scales, first_row_, std::ssize(y));
}

Nvfp4Rows Nvfp4Product::weights_of(Index part) const {
  const Index first = part * nvfp4_panel_outputs;
  if (first + nvfp4_panel_outputs > std::ssize(y_)) return {};
  const auto row_of = [&](const Matrix& stored) {
    return reinterpret_cast<const std::uint8_t*>(stored.row_bytes(first));
  };
  return {row_of(codes_), row_of(block_scales_), weight_.spec.columns()};
}

void Nvfp4Product::compute(const Nvfp4Input& x, Index part, const Nvfp4Rows& next) const {
  const Index first = part * nvfp4_panel_outputs;
  const std::span<float> y =
      y_.subspan(first, std::min(nvfp4_panel_outputs, std::ssize(y_) - first));
  const Nvfp4Panel panel{x.values.data(), x.steps.data(), weights_of(part), next, y.data()};
  if (x.steps.empty() || panel.weights.columns == 0 || !kernel_.multiply_nvfp4(panel)) {
    const Matrix widened = weight_.read(first_row_ + first, std::ssize(y));
    const PackedRows packed(x.values, std::ssize(x.values));
    std::ranges::copy(multiply(kernel_, packed, widened), y.begin());
  }
  for (float& sum : y) sum = bf(sum * global_scale_);
}

void compute_all(std::span<const Nvfp4Product> products, std::span<const Nvfp4Input> inputs) {
  if (products.empty()) return;
  const Index parts = products.front().parts();
  const Index tasks = std::ssize(products) * parts;
  TaskQueue queue(tasks, [&](Index task, Index next) {
    products[task / parts].compute(
        inputs[task / parts % inputs.size()], task % parts,
        next < tasks ? products[next / parts].weights_of(next % parts) : Nvfp4Rows{});
  });
  parallel_for(std::min<Index>(thread_count(), tasks), [&](Index) { queue.drain(); });
  queue.rethrow();
}

}  // namespace step5::cpu
