// Products on an FP32 machine, beside the loop that defines them.
#pragma once

#include <catch2/catch.hpp>

#include "fixtures/synthetic.hpp"
#include "ref_cpu/fp32/machine.hpp"

namespace step5::testing {

inline void check_product(fp32::Machine& machine, Index rows, int outputs, int depth,
                          fp32::Weights w, bool is_scaled) {
  INFO(rows << " × " << outputs << " × " << depth << " of " << name_of(w.type));
  const auto drawn = [](const char* name, DType type, Index count) {
    return draw_matrix(distribution(1, name, 0, 1), type, count, 0, 1);
  };
  const Matrix stored = drawn("w", w.type, Index{outputs} * depth);
  const std::vector<float> weights = stored.floats();
  const std::vector<float> x = drawn("x", DType::f32, rows * depth).floats();
  const std::vector<float> scales = drawn("scales", DType::f32, 64).floats();
  w.output_stride = w.depth_stride == 1 ? depth : 1;
  w.scales = is_scaled ? scales.data() : nullptr;
  w.scale_output_stride = 8;
  w.scale_depth_stride = 1;

  std::vector<float> expected(rows * outputs);
  for (Index i = 0; i < rows * outputs; ++i) {
    const auto n = static_cast<int>(i % outputs);
    for (int k = 0; k < depth; ++k) {
      const float weight = w.finished(weights[w.index_of(n, k)] * w.scale_of(n, k));
      expected[i] = std::fmaf(x[i / outputs * depth + k], weight, expected[i]);
    }
  }

  const fp32::Block its_w =
      machine.upload(std::vector(stored.bytes().begin(), stored.bytes().end()));
  const fp32::Block its_scales = machine.upload(scales);
  const fp32::Block its_x = machine.upload(x);
  std::vector<float> got(expected.size(), NAN);
  const fp32::Block its_y = machine.upload(got);
  w.data = fp32::data_of<std::byte>(its_w);
  w.scales = is_scaled ? fp32::data_of<float>(its_scales) : nullptr;
  fp32::Batch batch;
  for (Index row = 0; row < rows; ++row) {
    batch.x.push_back(fp32::data_of<float>(its_x) + row * depth);
    batch.y.push_back(fp32::data_of<float>(its_y) + row * outputs);
    if (row == 0 || row == rows - 1) batch.close(outputs, depth, w);
  }
  machine.multiply(batch);
  machine.read(its_y.get(), std::as_writable_bytes(std::span(got)));
  CHECK(std::ranges::equal(got, expected));
}

/// Every edge of a tile, and every way to read a weight.
inline void check_products(fp32::Machine& machine) {
  for (const DType type : {DType::f32, DType::bf16, DType::e4m3}) {
    check_product(machine, 2, 1, 1, {.type = type}, false);
    check_product(machine, 18, 131, 530, {.type = type}, true);
    check_product(machine, 50, 13, 38, {.type = type, .swaps_pairs = true, .rounding = {4, -6, 2}},
                  true);
  }
  check_product(machine, 300, 20, 33, {.depth_stride = 20}, false);
  for (const fp32::Form form : {fp32::Form::square, fp32::Form::magnitude}) {
    check_product(machine, 5, 30, 160, {.type = DType::e4m3, .form = form}, true);
  }
}

}  // namespace step5::testing
