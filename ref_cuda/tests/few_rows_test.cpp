// Shapes that reach Hopper's kernels for few rows. Elsewhere they test the general kernel again.
#include "ref_cuda/tests/products.hpp"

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

}  // namespace

// On 132 multiprocessors the outputs choose tiles and clusters of every kind, more than one tile
// for a block, and tiles that only fill up a cluster. The longest input goes round the ring, and
// ends within a stage.
TEST_CASE("fused projections of few rows match") {
  using Sizes = std::pair<std::vector<Index>, Index>;
  const WeightFormat format = GENERATE(WeightFormat::bf16, WeightFormat::nvfp4);
  const Index rows = GENERATE(1, 7, 9, 16);
  const auto [outputs, inputs] =
      GENERATE(Sizes{{1}, 256}, Sizes{{33, 5, 64, 1, 2, 70, 16, 9}, 768}, Sizes{{45}, 47 * 256},
               Sizes{{7000, 3}, 512}, Sizes{{26000, 131}, 256}, Sizes{{3200, 1}, 9 * 256});
  check_projections(format, rows, outputs, inputs);
}

// More than 16 uses come in waves.
TEST_CASE("few uses of experts match, and those without a slot are left alone") {
  using Sizes = std::tuple<Index, Index, Index>;
  constexpr int experts = 40;
  const WeightFormat format = GENERATE(WeightFormat::bf16, WeightFormat::e4m3, WeightFormat::nvfp4);
  const auto [rows, outputs, inputs] =
      GENERATE(Sizes{1, 141, 4096}, Sizes{5, 1700, 256}, Sizes{6, 200, 3328});
  const int per_input = GENERATE(1, 3);
  check_experts(format, spread_ids(rows, experts), {experts, outputs, inputs}, per_input);
}

TEST_CASE("router logits of few rows match") {
  using Sizes = std::tuple<Index, Index, Index>;
  const auto [rows, outputs, inputs] =
      GENERATE(Sizes{1, 352, 4096}, Sizes{9, 13, 128}, Sizes{16, 21, 896});
  const Rows x = drawn("x", position_range(0, rows), inputs);
  check_op(RouterLogits{loose_weight("router", DType::bf16, {outputs, inputs})}, {&x});
}

TEST_CASE("one use of an FP8 expert truncates as dot16 does, for every code") {
  check_hard_codes(1);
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
