#include "ref_cpu/vector/nvfp4_product.hpp"

#include <algorithm>
#include <cstring>

#include "ref_cpu/base/clones.hpp"
#include "ref_cpu/base/parallel.hpp"
#include "ref_cpu/formats/numbers.hpp"
#include "ref_cpu/vector/nvfp4_panel.hpp"

namespace step5::cpu {
namespace {

STEP5_CLONES std::vector<std::int8_t> byte_exponents(std::span<const float> x) {
  if (std::ssize(x) % nvfp4_run != 0) return {};
  std::vector<std::int8_t> exponents(x.size());
  std::int8_t* to = exponents.data();
  int outside = 0;
  for (std::size_t k = 0; k < x.size(); ++k) {
    const auto size = static_cast<int>(bits_of(x[k]) & 0x7FFFFFFF);
    const int exponent = (size >> 23) - 127;
    const int kept = size == 0 ? 0 : exponent;
    outside |= kept ^ std::min(std::max(kept, least_nvfp4_input), most_nvfp4_input);
    to[k] = static_cast<std::int8_t>(size == 0 ? no_byte_exponent : exponent);
  }
  using Eight [[gnu::vector_size(8)]] = std::int8_t;
  for (std::size_t first = 0; first < x.size(); first += sizeof(Eight)) {
    Eight eight;
    std::memcpy(&eight, to + first, sizeof eight);
    eight = __builtin_shufflevector(eight, eight, 0, 2, 4, 6, 1, 3, 5, 7);
    std::memcpy(to + first, &eight, sizeof eight);
  }
  if (outside != 0) exponents.clear();
  return exponents;
}

}  // namespace

Nvfp4Product::Nvfp4Product(const PanelKernel& kernel, const Weight& weight, Index matrix,
                           std::span<const float> x, std::span<float> y)
    : kernel_(kernel),
      weight_(weight),
      first_row_(matrix * std::ssize(y)),
      x_(x),
      y_(y),
      global_scale_(weight.global_scale(matrix)),
      exponents_(byte_exponents(x)) {
  if (exponents_.empty()) return;
  const Nvfp4Tensors stored = nvfp4_tensors(weight.spec);
  codes_ = weight.source->read(stored.codes, first_row_, std::ssize(y));
  block_scales_ = weight.source->read(stored.block_scales, first_row_, std::ssize(y));
}

Index Nvfp4Product::parts() const { return ceil_div(std::ssize(y_), nvfp4_panel_outputs); }

bool Nvfp4Product::multiply_packed(Index first, std::span<float> sums) const {
  if (exponents_.empty() || std::ssize(sums) < nvfp4_panel_outputs) return false;
  const auto row_of = [&](const Matrix& stored) {
    return reinterpret_cast<const std::uint8_t*>(stored.row_bytes(first));
  };
  return kernel_.multiply_nvfp4({.inputs = x_.data(),
                                 .exponents = exponents_.data(),
                                 .columns = std::ssize(x_),
                                 .codes = row_of(codes_),
                                 .block_scales = row_of(block_scales_),
                                 .result = sums.data()});
}

void Nvfp4Product::compute(Index part) const {
  const Index first = part * nvfp4_panel_outputs;
  const std::span<float> y =
      y_.subspan(first, std::min(nvfp4_panel_outputs, std::ssize(y_) - first));
  if (!multiply_packed(first, y)) {
    const Matrix widened = weight_.read(first_row_ + first, std::ssize(y));
    std::ranges::copy(multiply(kernel_, PackedRows(x_, std::ssize(x_)), widened), y.begin());
  }
  for (float& sum : y) sum = bf(sum * global_scale_);
}

void compute_all(std::span<const Nvfp4Product> products) {
  if (products.empty()) return;
  const Index parts = products.front().parts();
  parallel_for(std::ssize(products) * parts,
               [&](Index task) { products[task / parts].compute(task % parts); });
}

}  // namespace step5::cpu
