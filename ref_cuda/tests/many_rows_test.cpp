// Shapes that reach Hopper's kernels for many rows. Elsewhere they test the general kernel again.
#include "ref_cuda/tests/products.hpp"

namespace step5::testing {

using cuda::kernels::WeightFormat;

TEST_CASE("fused projections of many rows match") {
  check_projections(WeightFormat::bf16, 17, {8}, 8);
  check_projections(WeightFormat::bf16, 75, {40, 8, 64, 200, 16, 72, 8, 24}, 1672);
  check_projections(WeightFormat::bf16, 120, {3992, 8}, 72);
  check_projections(WeightFormat::nvfp4, 70, {136, 16}, 512);
}

// The operands and results take half of the budget, and the weights as BF16 would take all of it.
TEST_CASE("NVFP4 projections of many rows match where there is no room to widen them") {
  check_projections(WeightFormat::nvfp4, 70, {1016, 8}, 512, cuda::mebibyte);
}

// On 132 multiprocessors these choose each of the larger tiles. The last has two bands of rows, and
// several tiles for each block.
TEST_CASE("projections match in every large tile", "[slow]") {
  using Sizes = std::pair<Index, Index>;
  const auto [rows, outputs] = GENERATE(Sizes{250, 3960}, Sizes{500, 3960}, Sizes{500, 5944},
                                        Sizes{500, 7928}, Sizes{2100, 1976});
  check_projections(WeightFormat::bf16, rows, {outputs, 24}, 584);
}

TEST_CASE("router logits of many rows match") {
  using Sizes = std::pair<Index, Index>;
  const auto [rows, inputs] = GENERATE(Sizes{17, 1160}, Sizes{3100, 136});
  const Rows x = drawn("x", position_range(0, rows), inputs);
  const RouterLogits op{loose_weight("router", DType::bf16, {344, inputs})};
  CHECK_THAT(difference(cuda::evaluator()(op, {&x}), cpu::evaluator()(op, {&x})),
             Catch::Equals(""));
}

// Expert e has 13e + 1 uses, which gives batches of every size, and experts with two. The last has
// none.
TEST_CASE("many uses of experts match, and those without a slot are left alone") {
  constexpr Index experts = 15;
  std::vector<float> listed;
  for (Index expert = 0; expert < experts - 1; ++expert) {
    listed.insert(listed.end(), 13 * expert + 1, static_cast<float>(expert));
  }
  Rows ids(position_range(0, std::ssize(listed) / 3), 3);
  for (Index use = 0; use < std::ssize(listed); ++use) {
    ids.values()[use] = listed[use * 11 % listed.size()];
  }
  const WeightFormat format = GENERATE(WeightFormat::bf16, WeightFormat::e4m3, WeightFormat::nvfp4);
  const Index short_input = format == WeightFormat::nvfp4 ? 256 : 144;
  check_experts(format, ids, {experts, 1288, short_input}, 3);  // more tiles than blocks
  check_experts(format, ids, {experts, 136, 1792}, 1);
}

// Each output shows one quantised input. The first sets every block's scale to 1.
TEST_CASE("many uses of an FP8 expert round every input as the cpu does") {
  ExpertStack stack = one_fp8_expert(fp8_block, fp8_block);
  const auto identity = [](Index i, float /*value*/) {
    return i / fp8_block == i % fp8_block ? 1.0F : 0.0F;
  };
  const EditedWeights source(*stack.values.source, {{stack.values.spec.name, identity}});
  stack.values.source = &source;
  Rows x(position_range(0, 50), fp8_block);
  std::uint16_t code = encode_bf16(e4m3_max);
  for (Index i = 0; i < std::ssize(x.values()); ++i) {
    x.values()[i] =
        i % fp8_block == 0 ? e4m3_max : decode_bf16(code--) * (i % 3 == 0 ? -1.0F : 1.0F);
  }
  REQUIRE(decode_bf16(code) < 0x1p-11F);
  const Rows ids(x.positions(), 1);
  check_op(ExpertLinear{stack}, {&x, &ids});
}

TEST_CASE("many uses of an FP8 expert truncate as dot16 does, for every code") {
  check_hard_codes(24);
}

}  // namespace step5::testing
