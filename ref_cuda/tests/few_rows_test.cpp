// Shapes that reach Hopper's kernels for few rows. Elsewhere they test the general kernel again.
#include <numeric>

#include "ref_cpu/vector/cpu.hpp"
#include "ref_cuda/bench/drawn_matrices.hpp"
#include "ref_cuda/engine/device.hpp"
#include "ref_cuda/memory/tensor.hpp"
#include "ref_cuda/tests/support.hpp"

namespace step5::testing {
namespace {

using cuda::kernels::WeightFormat;

/// Three slots a row. Some experts are used twice.
Rows spread_ids(Index rows, Index experts) {
  Rows ids(position_range(0, rows), 3);
  for (Index use = 0; use < 3 * rows; ++use)
    ids.values()[use] = static_cast<float>(use * use % experts);
  return ids;
}

ExpertStack one_fp8_expert(Index outputs, Index inputs) {
  return {loose_weight("stack", DType::e4m3, {1, outputs, inputs}),
          loose_weight("weight_scale_inv", DType::f32,
                       {1, ceil_div(outputs, fp8_block), inputs / fp8_block})};
}

}  // namespace

// On 132 multiprocessors the outputs choose tiles of every kind, and more than one for a block. The
// longest input goes round the ring, and ends within a stage.
TEST_CASE("fused projections of few rows match") {
  using Sizes = std::pair<std::vector<Index>, Index>;
  const WeightFormat format = GENERATE(WeightFormat::bf16, WeightFormat::nvfp4);
  const Index rows = GENERATE(1, 7, 9, 16);
  const auto [outputs, inputs] =
      GENERATE(Sizes{{1}, 256}, Sizes{{33, 5, 64, 1, 2, 70, 16, 9}, 768}, Sizes{{45}, 47 * 256},
               Sizes{{7000, 3}, 512}, Sizes{{26000, 131}, 256});
  CAPTURE(format, rows, outputs, inputs);
  const cuda::Stream stream(cuda::needs_emulation(cuda::Dot16::probed));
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
    for (Index row = 0; row < rows; ++row)
      next = std::ranges::copy(whole[row].subspan(first, count), next).out;
    first += count;
  }
  CHECK_THAT(difference(download(stream, y), expected), Catch::Equals(""));
}

// More than 16 uses come in waves.
TEST_CASE("few uses of experts match, and those without a slot are left alone") {
  using Sizes = std::tuple<Index, Index, Index>;
  constexpr int experts = 40;
  const WeightFormat format = GENERATE(WeightFormat::bf16, WeightFormat::e4m3, WeightFormat::nvfp4);
  const auto [rows, outputs, inputs] =
      GENERATE(Sizes{1, 141, 4096}, Sizes{5, 1700, 256}, Sizes{6, 200, 3328});
  const int per_input = GENERATE(1, 3);
  CAPTURE(format, rows, outputs, inputs, per_input);
  const cuda::Stream stream(cuda::needs_emulation(cuda::Dot16::probed));
  const cuda::DrawnMatrices gate(stream, "gate", format, {experts, outputs, inputs});
  const cuda::DrawnMatrices up(stream, "up", format, {experts, outputs, inputs});
  const Rows ids = spread_ids(rows, experts);
  const Rows x = drawn("x", ids.positions(), 3 / per_input * inputs);
  const cuda::Tensor given = upload(stream, x, DType::bf16);
  const cuda::Tensor given_ids = upload(stream, ids, DType::i32);
  const auto multiply = [&, inputs =
                                inputs](const std::vector<cuda::kernels::Projection>& projections) {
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

TEST_CASE("router logits of few rows match") {
  using Sizes = std::tuple<Index, Index, Index>;
  const auto [rows, outputs, inputs] =
      GENERATE(Sizes{1, 352, 4096}, Sizes{9, 13, 128}, Sizes{16, 21, 896});
  const Rows x = drawn("x", position_range(0, rows), inputs);
  check_op(RouterLogits{loose_weight("router", DType::bf16, {outputs, inputs})}, {&x});
}

// The first and the last input of each step cancel, so the result is made of what truncation left
// of the small terms.
TEST_CASE("one use of an FP8 expert truncates as dot16 does, for every code") {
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
  Rows x({0}, inputs);
  for (Index k = 0; k < inputs; ++k) {
    x[0][k] = k % 16 == 0 || k % 16 == 15 ? e4m3_max : decode_e4m3(random_bits(4, k) & 0x9F);
  }
  const Rows ids({0}, 1);
  const Rows y = check_op(ExpertLinear{stack}, {&x, &ids}, Nans::must_match);
  CHECK(std::ranges::count_if(y.values(), is_nan) == nan_outputs);
}

TEST_CASE("among few rows, one that is not finite spoils no other") {
  Rows x = drawn("x", position_range(0, 5), 256);
  x[1][255] = canonical_nan();
  x[4][0] = infinity();
  std::ranges::fill(x[2], 0.0F);
  const Rows ids(x.positions(), 1);
  const Weight weight = loose_weight("matrix", DType::bf16, {40, 256});
  for (const Op& op : {Op{Linear{weight}}, Op{RouterLogits{weight}}}) {
    CHECK(std::ranges::count_if(check_op(op, {&x}, Nans::must_match).values(), is_finite) ==
          3 * 40);
  }
  const Rows y = check_op(ExpertLinear{one_fp8_expert(40, 256)}, {&x, &ids}, Nans::must_match);
  CHECK(std::ranges::count_if(y.values(), is_finite) == 3 * 40);
}

}  // namespace step5::testing
