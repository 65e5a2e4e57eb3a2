#include "ref_cpu/vector/nvfp4_product.hpp"

#include <algorithm>

#include "ref_cpu/base/clones.hpp"
#include "ref_cpu/base/parallel.hpp"
#include "ref_cpu/formats/numbers.hpp"
#include "ref_cpu/vector/nvfp4_panel.hpp"

namespace step5::cpu {
namespace {

constexpr Index part_outputs = 64;

STEP5_CLONES std::vector<std::int8_t> byte_exponents(std::span<const float> x) {
  if (std::ssize(x) % nvfp4_run != 0) return {};
  std::vector<std::int8_t> exponents(x.size());
  std::int8_t* to = exponents.data();
  int outside = 0;
  for (std::size_t first = 0; first < x.size(); first += 8) {
    for (std::size_t k = 0; k < 8; ++k) {
      const float value = x[first + k];
      const int exponent = static_cast<int>(bits_of(value) >> 23 & 0xFF) - 127;
      const int kept = value == 0 ? 0 : exponent;
      outside |= static_cast<int>(kept != std::clamp(kept, least_nvfp4_input, most_nvfp4_input));
      to[first + k % 2 * 4 + k / 2] =
          value == 0 ? no_byte_exponent : static_cast<std::int8_t>(exponent);
    }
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

Index Nvfp4Product::parts() const { return ceil_div(std::ssize(y_), part_outputs); }

bool Nvfp4Product::multiply_packed(Index first, std::span<float> sums) const {
  if (exponents_.empty() || std::ssize(sums) % kernel_.lanes != 0) return false;
  for (Index done = 0; done < std::ssize(sums); done += kernel_.lanes) {
    const auto row_of = [&](const Matrix& stored) {
      return reinterpret_cast<const std::uint8_t*>(stored.row_bytes(first + done));
    };
    if (!kernel_.multiply_nvfp4({.inputs = x_.data(),
                                 .exponents = exponents_.data(),
                                 .columns = std::ssize(x_),
                                 .codes = row_of(codes_),
                                 .block_scales = row_of(block_scales_),
                                 .has_next = done + kernel_.lanes < std::ssize(sums),
                                 .result = &sums[done]}))
      return false;
  }
  return true;
}

void Nvfp4Product::compute(Index part) const {
  const Index first = part * part_outputs;
  const std::span<float> y = y_.subspan(first, std::min(part_outputs, std::ssize(y_) - first));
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
