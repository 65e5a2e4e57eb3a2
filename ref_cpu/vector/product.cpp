#include "ref_cpu/vector/product.hpp"

#include <algorithm>
#include <cstdlib>

#include "ref_cpu/base/error.hpp"
#include "ref_cpu/base/parallel.hpp"
#include "ref_cpu/formats/dot16.hpp"

namespace step5::cpu {
namespace {

constexpr Index task_outputs = 64;

/// Widens `range` to the step's exponents.
Step pack_step(std::span<const float> values, ExponentRange& range) {
  Step step{};
  if (values.size() >= dot16_width) {  // a constant size lets the copy be inlined
    std::copy_n(values.begin(), dot16_width, step.values);
  } else {
    std::ranges::copy(values, step.values);
  }
  std::int16_t least = 127;
  std::int16_t most = -127;
#pragma GCC unroll 1  // left as a loop, it is vectorised
  for (int k = 0; k < dot16_width; ++k) {
    const bool is_zero = step.values[k] == 0;
    const auto exponent = static_cast<std::int16_t>((bits_of(step.values[k]) >> 23 & 0xFF) - 127);
    const std::int16_t candidate = is_zero ? std::int16_t{127} : exponent;
    step.exponents[k] = is_zero ? no_exponent : exponent;
    least = candidate < least ? candidate : least;
    most = exponent > most ? exponent : most;
  }
  range = {std::min<int>(range.least, least), std::max<int>(range.most, most)};
  return step;
}

}  // namespace

std::vector<const PanelKernel*> available_kernels() {
  std::vector<const PanelKernel*> kernels;
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl")) {
    kernels.push_back(&avx512_kernel);
  }
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    kernels.push_back(&avx2_kernel);
  }
#endif
  kernels.push_back(&portable_kernel);
  return kernels;
}

const PanelKernel& default_kernel() {
  const char* wanted = std::getenv("STEP5_CPU_KERNEL");
  std::string names;
  for (const PanelKernel* kernel : available_kernels()) {
    if (wanted == nullptr || std::string_view(wanted) == kernel->name) return *kernel;
    names += std::string(" ") + kernel->name;
  }
  throw InputError("STEP5_CPU_KERNEL is \"{}\", expected one of:{}", printable(wanted), names);
}

PackedRows::PackedRows(std::span<const float> values, Index columns)
    : rows_(std::ssize(values) / columns),
      columns_(columns),
      ranges_(ceil_div(rows(), panel_rows)) {
  const Index steps = ceil_div(columns, dot16_width);
  // Not cleared, which one thread would do while the others wait.
  steps_ = std::make_unique_for_overwrite<Step[]>(rows() * steps);
  parallel_for(std::ssize(ranges_), [&](Index tile) {
    const Index first = tile * panel_rows;
    const Index count = std::min(panel_rows, rows() - first);
    ExponentRange range{127, -127};
    for (Index i = 0; i < count; ++i) {
      const std::span<const float> source = values.subspan((first + i) * columns, columns);
      for (Index step = 0; step < steps; ++step) {
        steps_[first * steps + step * count + i] =
            pack_step(source.subspan(step * dot16_width), range);
      }
    }
    ranges_[tile] = range;
  });
}

Panel PackedRows::tile(Index tile) const {
  Panel panel{};
  panel.steps = &steps_[tile * panel_rows * ceil_div(columns_, dot16_width)];
  panel.input_range = ranges_[tile];
  panel.rows = std::min(panel_rows, rows() - tile * panel_rows);
  panel.columns = columns_;
  return panel;
}

std::vector<float> multiply(const PanelKernel& kernel, const PackedRows& x, const Matrix& w,
                            const BlockScales* scales) {
  std::vector<float> y(x.rows() * w.rows);
  const Index blocks = ceil_div(w.columns, fp8_block);
  const Index stripes = ceil_div(w.rows, task_outputs);
  parallel_for(ceil_div(x.rows(), panel_rows) * stripes, [&](Index task) {
    const Index first_row = task / stripes * panel_rows;
    const Index first_output = task % stripes * task_outputs;
    Panel panel = x.tile(task / stripes);
    panel.weights_are_e4m3 = w.type == DType::e4m3;
    panel.result_stride = w.rows;
    if (scales != nullptr) {
      panel.input_scales = &scales->inputs[first_row * blocks];
      panel.weight_scales = &scales->weights[first_output / fp8_block * blocks];
    }
    const Index end = std::min(first_output + task_outputs, w.rows);
    for (Index n = first_output; n < end; n += kernel.lanes) {
      panel.weights = w.row_bytes(n);
      panel.outputs = std::min(kernel.lanes, end - n);
      panel.result = &y[first_row * w.rows + n];
      kernel.multiply(panel);
    }
  });
  return y;
}

float dot16_on(const PanelKernel& kernel, float acc, std::span<const float> a,
               std::span<const float> b) {
  const PackedRows x(a, dot16_width);
  const Matrix w = make_matrix(DType::bf16, b, dot16_width);
  float result = 0;
  Panel panel = x.tile(0);
  panel.weights = w.data;
  panel.outputs = 1;
  panel.start = acc;
  panel.result = &result;
  kernel.multiply(panel);
  return result;
}

}  // namespace step5::cpu
