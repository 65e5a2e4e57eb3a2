// Checks that the tests of products with few rows and with many share.
#pragma once

#include <numeric>

#include "ref_cpu/vector/cpu.hpp"
#include "ref_cuda/bench/drawn_matrices.hpp"
#include "ref_cuda/engine/device.hpp"
#include "ref_cuda/memory/tensor.hpp"
#include "ref_cuda/tests/support.hpp"

namespace step5::testing {

inline ExpertStack one_fp8_expert(Index outputs, Index inputs) {
  return {loose_weight("stack", DType::e4m3, {1, outputs, inputs}),
          loose_weight("weight_scale_inv", DType::f32,
                       {1, ceil_div(outputs, fp8_block), inputs / fp8_block})};
}

/// One call for all the projections.
inline void check_projections(cuda::kernels::WeightFormat format, Index rows,
                              const std::vector<Index>& outputs, Index inputs,
                              Index budget = INT64_MAX) {
  CAPTURE(format, rows, outputs, inputs);
  const cuda::Stream stream(cuda::needs_emulation(cuda::Dot16::probed), budget);
  const Index all_outputs = std::reduce(outputs.begin(), outputs.end());
  const cuda::DrawnMatrices weights(stream, "weight", format, {all_outputs, inputs});
  const Rows x = drawn("x", position_range(0, rows), inputs);
  const cuda::Tensor given = upload(stream, x, DType::bf16);
  const cuda::Tensor y = allocate(stream, {0, 1}, rows * all_outputs, DType::bf16);
  linear(stream.queue(), {{given.memory.as(), given.row_bytes()}, rows, inputs},
         weights.cut(outputs, rows, y.bf16()));

  const Rows whole = cpu::evaluator()(Linear{weights.on_host().values}, {&x});
  Rows expected({0}, y.width);
  auto next = expected.values().begin();
  for (Index first = 0; const Index count : outputs) {
    for (Index row = 0; row < rows; ++row) {
      next = std::ranges::copy(whole[row].subspan(first, count), next).out;
    }
    first += count;
  }
  CHECK_THAT(difference(download(stream, y), expected), Catch::Equals(""));
}

/// Two stacks in one call, and then one through slots. `ids` has three uses a row, of which only
/// the very first is of expert 0.
inline void check_experts(cuda::kernels::WeightFormat format, const Rows& ids, const Shape& shape,
                          int per_input) {
  CAPTURE(format, ids.size(), shape, per_input);
  const Index experts = shape[0];
  const Index outputs = shape[1];
  const Index inputs = shape[2];
  const cuda::Stream stream(cuda::needs_emulation(cuda::Dot16::probed));
  const cuda::DrawnMatrices gate(stream, "gate", format, shape);
  const cuda::DrawnMatrices up(stream, "up", format, shape);
  const Rows x = drawn("x", ids.positions(), 3 / per_input * inputs);
  const cuda::Tensor given = upload(stream, x, DType::bf16);
  const cuda::Tensor given_ids = upload(stream, ids, DType::i32);
  const auto multiply = [&](const std::vector<cuda::kernels::Projection>& projections) {
    expert_linear(stream.queue(),
                  {{given.memory.as(), inputs * 2}, x.size() * 3 / per_input, inputs},
                  {experts, given_ids.i32(), per_input}, projections);
  };

  const cuda::Tensor gates = allocate(stream, given.places, 3 * outputs, DType::bf16);
  const cuda::Tensor ups = allocate(stream, given.places, 3 * outputs, DType::bf16);
  multiply({{gate.on_device(), gates.bf16()}, {up.on_device(), ups.bf16()}});
  const Rows expected_gates = cpu::evaluator()(ExpertLinear{gate.on_host()}, {&x, &ids});
  Rows expected = cpu::evaluator()(ExpertLinear{up.on_host()}, {&x, &ids});
  CHECK_THAT(difference(download(stream, gates), expected_gates), Catch::Equals(""));
  CHECK_THAT(difference(download(stream, ups), expected), Catch::Equals(""));

  // Seen from the second matrix on, expert e stands in slot e − 1, and the first in none.
  std::vector<int> slots(experts);
  std::iota(slots.begin(), slots.end(), -1);
  const cuda::Memory given_slots = stream.upload<int>(slots);
  cuda::kernels::Matrices cached = up.on_device();
  cached.values.data += cached.stride;
  cached.block_scales.data += cached.block_scale_stride;
  cached.count -= 1;
  cached.slots = given_slots.as<int>();
  multiply({{cached, gates.bf16()}});
  std::ranges::copy(expected_gates[0].first(outputs), expected[0].begin());
  CHECK_THAT(difference(download(stream, gates), expected), Catch::Equals(""));
}

/// The first and the last input of each step cancel, so the result is made of what truncation left
/// of the small terms.
inline void check_hard_codes(Index rows) {
  constexpr Index inputs = 256;
  constexpr Index nan_outputs = 2;
  ExpertStack stack = one_fp8_expert(400, inputs);
  const auto hard_code = [](Index i, float /*value*/) {
    if (i == 5 || i == inputs + 130) return canonical_nan();
    const float large = decode_e4m3(i / inputs % 0x7F);
    if (i % 16 == 0 || i % 16 == 15) return i % 16 == 0 ? large : -large;
    const auto code = static_cast<std::uint8_t>(random_bits(3, i));
    return decode_e4m3(i / inputs < 300 ? code & 0x9F : code % 0x7F | (code & 0x80));
  };
  const EditedWeights source(*stack.values.source, {{stack.values.spec.name, hard_code}});
  stack.values.source = &source;
  Rows x(position_range(0, rows), inputs);
  for (Index k = 0; k < rows * inputs; ++k) {
    x.values()[k] = k % 16 == 0 || k % 16 == 15 ? e4m3_max : decode_e4m3(random_bits(4, k) & 0x9F);
  }
  const Rows ids(x.positions(), 1);
  const Rows y = check_op(ExpertLinear{stack}, {&x, &ids}, Nans::must_match);
  CHECK(std::ranges::count_if(y.values(), is_nan) == rows * nan_outputs);
}

}  // namespace step5::testing
