#include "ref_cpu/formats/numbers.hpp"
#include "ref_cpu/tests/support/nvfp4.hpp"
#include "ref_cuda/tests/support.hpp"

namespace step5::testing {
namespace {

ExpertStack loose_stack(bool is_fp8, Index experts, Index outputs, Index inputs) {
  if (!is_fp8) return {loose_weight("stack", DType::bf16, {experts, outputs, inputs}), {}};
  return {loose_weight("stack", DType::e4m3, {experts, outputs, inputs}),
          loose_weight("weight_scale_inv", DType::f32,
                       {experts, ceil_div(outputs, fp8_block), ceil_div(inputs, fp8_block)})};
}

/// The first experts get most of the uses, and the last gets none.
Rows lopsided_ids(Index rows, Index slots, Index experts) {
  Rows ids(position_range(0, rows), slots);
  for (Index i = 0; i < rows * slots; ++i) {
    ids.values()[i] = static_cast<float>(
        std::min(random_bits(1, i) % (experts - 1), random_bits(2, i) % (experts - 1)));
  }
  return ids;
}

}  // namespace

// On an H100 the rows choose the small, the medium and the large tile.
TEST_CASE("dense products match at every tile shape and ragged edge") {
  using Sizes = std::tuple<Index, Index, Index>;
  const auto [rows, outputs, inputs] =
      GENERATE(Sizes{1, 1, 1}, Sizes{1, 100, 1400}, Sizes{16, 33, 257}, Sizes{17, 64, 128},
               Sizes{130, 70, 523}, Sizes{1100, 2050, 75}, Sizes{1030, 2048, 328});
  CAPTURE(rows, outputs, inputs);
  const Rows x = drawn("x", position_range(0, rows), inputs);
  const Weight weight = loose_weight("matrix", DType::bf16, {outputs, inputs});
  check_op(Linear{weight}, {&x});
  if (rows < 1000) check_op(RouterLogits{weight}, {&x});
}

TEST_CASE("expert products match at every tile shape and ragged edge") {
  using Sizes = std::tuple<Index, Index, Index>;
  const bool is_fp8 = GENERATE(false, true);
  const auto [rows, outputs, inputs] = GENERATE(Sizes{1, 130, 1300}, Sizes{30, 45, 131},
                                                Sizes{100, 200, 400}, Sizes{330, 1030, 270});
  CAPTURE(is_fp8, rows, outputs, inputs);
  constexpr Index slots = 3;
  constexpr Index experts = 9;
  const Rows ids = lopsided_ids(rows, slots, experts);
  const Rows x = drawn("x", ids.positions(), rows % 20 == 0 ? slots * inputs : inputs);
  check_op(ExpertLinear{loose_stack(is_fp8, experts, outputs, inputs)}, {&x, &ids});
}

TEST_CASE("NVFP4 products match at every tile shape and ragged edge", "[nvfp4]") {
  using Sizes = std::tuple<Index, Index, Index>;
  const auto [rows, outputs, inputs] =
      GENERATE(Sizes{1, 130, 1296}, Sizes{30, 45, 16}, Sizes{100, 200, 400}, Sizes{1100, 2052, 48});
  CAPTURE(rows, outputs, inputs);
  constexpr Index experts = 9;
  Weight matrix = loose_weight("matrix", DType::bf16, {outputs, inputs});
  ExpertStack stack = loose_stack(false, experts, outputs, inputs);
  QuantizedWeights source(nullptr);  // only quantised tensors are read
  for (Weight* weight : {&matrix, &stack.values}) {
    source.quantize(*weight);
    *weight = {.source = &source, .spec = weight->spec, .nvfp4 = true};
  }
  const std::array<float, experts> unlike{0.1F, 0.2F, 0.3F, 0.4F, 0.5F, 0.6F, 0.7F, 0.8F, 0.9F};
  source.put(nvfp4_tensors(stack.values.spec).global_scales.name, std::as_bytes(std::span(unlike)));

  const Rows ids = lopsided_ids(rows, 3, experts);
  const Rows x = drawn("x", ids.positions(), inputs);
  check_op(Linear{matrix}, {&x});
  check_op(ExpertLinear{stack}, {&x, &ids});
}

TEST_CASE("every E4M3 code is widened to its value") {
  constexpr Index codes = 256;
  constexpr Index inputs = 32;
  ExpertStack stack = loose_stack(true, 1, codes * inputs, inputs);
  // Each row has one code, in one place, among zeros.
  const auto one_code = [](Index i, float /*value*/) {
    const Index row = i / inputs;
    return i % inputs == row % inputs ? decode_e4m3(row / inputs) : 0.0F;
  };
  const EditedWeights source(*stack.values.source, {{stack.values.spec.name, one_code}});
  stack.values.source = &source;

  const Rows x = drawn("x", {0}, inputs);
  const Rows ids({0}, 1);
  const Rows y = check_op(ExpertLinear{stack}, {&x, &ids}, Nans::must_match);
  CHECK(std::ranges::count_if(y.values(), is_nan) == 2 * inputs);
}

TEST_CASE("every NVFP4 code is widened with every scale", "[nvfp4]") {
  constexpr Index inputs = 256;
  constexpr Index outputs = 254 * 16;
  const Weight plain = loose_weight("matrix", DType::bf16, {outputs, inputs});
  const Nvfp4Tensors stored = nvfp4_tensors(plain.spec);
  // Each row has one code among zeros, in a place that moves. Its scale is any but NaN.
  std::vector<std::uint8_t> codes(stored.codes.bytes());
  std::vector<std::uint8_t> scales(stored.block_scales.bytes(), encode_e4m3(1));
  for (Index row = 0; row < outputs; ++row) {
    const Index place = row * inputs + row / 3 % inputs;
    codes[place / 2] = row % 16 << place % 2 * 4;
    scales[place / nvfp4_block] = row / 16 + row / 16 / 0x7F;
  }
  const std::array g{0.3F};
  QuantizedWeights source(nullptr);
  source.put(stored.codes.name, std::as_bytes(std::span(codes)));
  source.put(stored.block_scales.name, std::as_bytes(std::span(scales)));
  source.put(stored.global_scales.name, std::as_bytes(std::span(g)));
  const Index rows = GENERATE(1, 2);  // each has a kernel of its own
  const Rows x = drawn("x", position_range(0, rows), inputs);
  check_op(Linear{{.source = &source, .spec = plain.spec, .nvfp4 = true}}, {&x});
}

TEST_CASE("a row that is not finite spoils no other row") {
  Rows x = drawn("x", position_range(0, 20), 150);
  x[3][149] = canonical_nan();
  x[7][0] = infinity();
  const Rows ids = lopsided_ids(20, 1, 3);
  for (const Rows& y :
       {check_op(Linear{loose_weight("matrix", DType::bf16, {40, 150})}, {&x}, Nans::must_match),
        check_op(ExpertLinear{loose_stack(true, 3, 40, 150)}, {&x, &ids}, Nans::must_match)}) {
    CHECK(std::ranges::count_if(y.values(), is_finite) == 18 * 40);
  }
}

TEST_CASE("equal router scores go to the lower id") {
  const Weight stored = loose_weight("router_bias", DType::f32, {70});
  const EditedWeights source(*stored.source,
                             {{stored.spec.name, [](Index, float) { return 2.0F; }}});
  Rows logits = drawn("logits", {4, 9, 1000}, 70, DType::f32);
  for (float& logit : logits.values()) logit = std::round(logit);
  check_op(TopExperts{{&source, stored.spec}, 40}, {&logits});
}

TEST_CASE("norms match on rows wider than a block stages, and at scattered positions") {
  const Rows wide = drawn("x", {0, 5}, 9001, DType::f32);
  const RmsNorm norm{loose_weight("norm", DType::f32, {9001}), 1e-5F};
  check_op(norm, {&wide});
  check_op(FinalNorm{norm}, {&wide});

  const Rows heads = drawn("x", {0, 77, 1048575}, Index{3} * 37);
  check_op(NormRope{{loose_weight("norm", DType::f32, {37}), 1e-5F}, {18, 1e7F}}, {&heads});
}

TEST_CASE("single ops refuse what would make a kernel read out of bounds") {
  const Evaluator evaluate = cuda::evaluator();
  const ExpertLinear op{loose_stack(false, 3, 8, 16)};
  const Rows x = drawn("x", {0}, 16);
  const Rows narrow = drawn("x", {0}, 15);
  const Rows unrounded = drawn("x", {0}, 16, DType::f32);
  Rows ids({0}, 1);
  CHECK_THAT(refusal([&] { evaluate(op, {&narrow, &ids}); }), Catch::Contains("1 rows of 16"));
  CHECK_THAT(refusal([&] { evaluate(op, {&unrounded, &ids}); }), Catch::Contains("of type BF16"));
  ids[0][0] = 3;
  CHECK_THAT(refusal([&] { evaluate(op, {&x, &ids}); }), Catch::Contains("expected 0 to 2"));
}

}  // namespace step5::testing
