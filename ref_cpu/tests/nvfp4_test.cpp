#include "ref_cpu/tests/support/nvfp4.hpp"

#include <catch2/catch.hpp>
#include <random>

#include "ref_cpu/base/error.hpp"
#include "ref_cpu/formats/dot16.hpp"
#include "ref_cpu/formats/numbers.hpp"
#include "ref_cpu/scalar/scalar.hpp"
#include "ref_cpu/vector/cpu.hpp"

namespace step5 {
namespace {

using Bytes = std::vector<std::uint8_t>;

std::pair<Bytes, Bytes> quantized_bytes(const std::vector<float>& w, float g) {
  Bytes codes(w.size() / 2);
  Bytes scales(w.size() / nvfp4_block);
  quantize_nvfp4(w, g, codes.data(), scales.data());
  return {codes, scales};
}

/// Gives every BF16 tensor as F32.
class WidenedWeights : public SyntheticWeights {
 public:
  using SyntheticWeights::SyntheticWeights;

  Matrix read(const TensorSpec& spec, Index first_row, Index rows) const override {
    const Matrix stored = SyntheticWeights::read(spec, first_row, rows);
    return make_matrix(DType::f32, stored.floats(), stored.columns);
  }
};

testing::AllTaps taps_of_prompt(const Model& model, const Evaluator& evaluate,
                                const std::vector<Index>& passes) {
  testing::AllTaps taps;
  make_host_engine(model, evaluate)->feed(random_tokens(model.config, 5, 20), passes, &taps);
  return taps;
}

}  // namespace

TEST_CASE("NVFP4 ties go to the even code, and the even weight to the low nibble", "[nvfp4]") {
  const std::vector<float> ties{0.25F, 0.75F, 1.25F,  1.75F, 2.5F,  3.5F,  5,  6,
                                -0.0F, -0.1F, -0.75F, -1.5F, -2.5F, -3.5F, -5, -6};
  CHECK(quantized_bytes(ties, 1) ==
        std::pair(Bytes{0x20, 0x42, 0x64, 0x76, 0x80, 0xBA, 0xEC, 0xFE}, Bytes{0x38}));
  CHECK(quantized_bytes(std::vector(16, 0.0F), nvfp4_global_scale(0)) ==
        std::pair(Bytes(8, 0), Bytes{0x38}));
  CHECK(quantized_bytes(std::vector(16, 1e-9F), 1) == std::pair(Bytes(8, 0), Bytes{0x01}));
  CHECK(quantized_bytes(std::vector(16, 1e9F), 1) == std::pair(Bytes(8, 0x77), Bytes{0x7E}));
}

TEST_CASE("the quantiser equals the formulas written out", "[nvfp4]") {
  std::mt19937 random(1);
  std::vector<float> w(4099 * nvfp4_block);
  for (std::size_t i = 0; i < w.size(); ++i) {
    const int size = static_cast<int>(random() % 193) - 96;  // a coarse grid, full of ties
    w[i] = std::ldexp(static_cast<float>(size), -static_cast<int>(i / nvfp4_block % 26));
  }
  for (const float g : {nvfp4_global_scale(96), 0.125F}) {
    Bytes codes(w.size() / 2);
    Bytes scales;
    double noise = 0;
    for (std::size_t i = 0; i < w.size(); ++i) {
      if (i % nvfp4_block == 0) {
        const float largest = fabsf(std::ranges::max(std::span(&w[i], nvfp4_block), {}, fabsf));
        scales.push_back(encode_e4m3(clamp(largest / (6 * g), 0x1p-9F, 448)));
      }
      const float s = decode_e4m3(scales.back());
      const std::uint8_t code = encode_e2m1(w[i] / (s * g));
      codes[i / 2] |= code << (i % 2 * 4);
      noise += std::pow(w[i] - decode_e2m1(code) * s * g, 2);
    }
    CHECK((quantized_bytes(w, g) == std::pair(codes, scales)));
    CHECK(quantize_nvfp4(w, g, codes.data(), scales.data()).noise == Approx(noise).epsilon(1e-9));
  }
}

TEST_CASE("code times block scale is exact in BF16", "[nvfp4]") {
  const Bytes every_code{0x10, 0x32, 0x54, 0x76, 0x98, 0xBA, 0xDC, 0xFE};
  for (std::uint8_t scale = 0; scale < 0x7F; ++scale) {
    std::array<std::uint16_t, 16> widened{};
    widen_nvfp4(every_code.data(), std::span(&scale, 1), widened.data());
    for (int code = 0; code < 16; ++code) {
      REQUIRE(decode_bf16(widened[code]) == decode_e2m1(code) * decode_e4m3(scale));
    }
  }
}

TEST_CASE("an NVFP4 model has the same bits on every kernel and split", "[nvfp4]") {
  const Model plain = testing::blockable_model(2);
  const Model model = testing::in_nvfp4(plain);
  const testing::AllTaps reference = taps_of_prompt(model, scalar::evaluate, {20});
  CHECK(reference.first_difference(taps_of_prompt(plain, cpu::evaluator(), {20})) ==
        "layers.0.q_proj");
  for (const cpu::PanelKernel* kernel : cpu::available_kernels()) {
    CHECK(reference.first_difference(taps_of_prompt(model, cpu::evaluator(*kernel), {18, 1, 1}))
              .empty());
  }

  const Weight& q = model.layers[0].q;
  const auto values = [&](Tap tap) {
    std::vector<float> row;
    for (const std::uint32_t bits : reference.bits.at({0, tap})) row.push_back(float_from(bits));
    return row;
  };
  const std::vector<float> x = values(Tap::attn_norm);
  const std::vector<float> y = values(Tap::q_proj);
  for (Index n = 0; n < q.spec.rows(); ++n) {
    const float sum = chain(x.data(), q.read(n, 1).floats().data(), q.spec.columns());
    REQUIRE(y[n] == bf(sum * q.global_scale()));
  }
}

TEST_CASE("one row times packed NVFP4 has the scalar bits, for any codes, scales and inputs",
          "[nvfp4]") {
  constexpr Index outputs = 147;
  constexpr Index inputs = 1024;
  const auto stored = std::make_shared<testing::QuantizedWeights>(nullptr);
  const Linear op{{.source = stored.get(),
                   .spec = {"w.weight", DType::bf16, {outputs, inputs}},
                   .nvfp4 = true}};
  const Nvfp4Tensors names = nvfp4_tensors(op.weight.spec);
  stored->put(names.global_scales.name, std::as_bytes(std::span<const float>(std::array{0.37F})));

  for (unsigned seed = 0; seed < 200; ++seed) {
    std::mt19937 random(seed);
    const auto between = [&](int least, int most) {
      return std::uniform_int_distribution(least, most)(random);
    };
    // Narrow ranges give cancellation and full sums; wide ones, terms that are cut away.
    const auto range_in = [&](int least, int most) {
      const int first = between(least, most);
      return std::pair(
          first,
          std::min(most, first + (between(0, 1) == 0 ? between(0, 3) : between(0, most - least))));
    };
    const int zeros = std::array{0, 0, 50, 97}.at(seed % 4);  // in a hundred
    const auto draw_bytes = [&](const TensorSpec& spec, std::pair<int, int> range) {
      std::vector<std::byte> bytes(spec.bytes());
      for (std::byte& byte : bytes)
        byte = std::byte(between(0, 99) < zeros ? 0 : between(range.first, range.second));
      stored->put(spec.name, bytes);
    };
    const bool is_fullest = seed % 10 == 0;  // 1.5 · 1.25 · 1.99 in every term
    draw_bytes(names.codes, is_fullest ? std::pair(0x77, 0x77) : std::pair(0, 255));
    draw_bytes(names.block_scales, is_fullest       ? std::pair(0x3A, 0x3A)
                                   : seed % 25 == 1 ? std::pair(0x70, 0x7E)
                                                    : range_in(0, 0x7E));
    if (seed % 25 == 1) stored->tensors[names.block_scales.name][seed] |= std::byte{0x80};

    const auto [least, most] = seed % 7 == 0 ? range_in(-133, 100) : range_in(-60, 40);
    Rows x({0}, inputs);
    for (float& value : x.values()) {
      const int digits = is_fullest ? 255 : between(128, 255) * (2 * between(0, 1) - 1);
      value = between(0, 99) < zeros
                  ? 0
                  : bf(std::ldexp(static_cast<float>(digits), between(least, most) - 7));
    }
    const Rows expected = scalar::evaluate(op, {&x});
    for (const cpu::PanelKernel* kernel : cpu::available_kernels()) {
      INFO(kernel->name << ", seed " << seed);
      REQUIRE(std::ranges::equal(cpu::evaluator(*kernel)(op, {&x}).values(), expected.values(), {},
                                 bits_of, bits_of));
    }
  }
}

TEST_CASE("dequantised experts are near the weights that they were made from", "[nvfp4]") {
  const Model plain = testing::blockable_model(2);
  const Model model = testing::in_nvfp4(plain);
  const ExpertStack& stack = model.layers[1].experts.down;
  REQUIRE(stack.is_nvfp4());
  const std::vector<float> before = plain.layers[1].experts.down.dequantized(5).floats();
  const std::vector<float> after = stack.dequantized(5).floats();
  // Half the widest gap between codes is s · g, and s is at most 448.
  const float bound = e4m3_max * stack.global_scale_of(5);
  for (std::size_t i = 0; i < before.size(); ++i) REQUIRE(fabsf(after[i] - before[i]) <= bound);
  CHECK(stack.values.dequantized(5 * stack.outputs() - 1, 2).row(1) == stack.dequantized(5).row(0));

  const Model fp8 = synthetic_model("odd", testing::odd_config(), 1);
  const ExpertStack& gate = fp8.layers[0].experts.gate;
  CHECK(gate.dequantized(2).row(130)[149] ==
        gate.values_of(2).row(130)[149] * gate.scales_of(2)[3]);
}

TEST_CASE("a NaN among NVFP4 scales is refused by name", "[nvfp4]") {
  const Model plain = testing::blockable_model(2);
  testing::QuantizedWeights weights(plain.source);
  weights.quantize(plain.lm_head);
  const Weight head{.source = &weights, .spec = plain.lm_head.spec, .nvfp4 = true};
  weights.tensors.at("lm_head.weight_scale")[9 * 70] = std::byte{0xFF};
  CHECK_THROWS_WITH(head.read(), Catch::Contains("lm_head.weight_scale has NaN in row 70"));
  const float nan = canonical_nan();
  weights.put("lm_head.weight_scale_2", std::as_bytes(std::span(&nan, 1)));
  CHECK_THROWS_WITH(head.global_scale(), Catch::Contains("lm_head.weight_scale_2 has nan"));
}

TEST_CASE("a source may give matrices in a wider type", "[nvfp4]") {
  const Model model = synthetic_model("odd", testing::odd_config(), 1);
  const Model widened("widened", model.config, std::make_shared<WidenedWeights>(model.config, 1));
  const testing::AllTaps reference = taps_of_prompt(model, cpu::evaluator(), {20});
  CHECK(reference.first_difference(taps_of_prompt(widened, cpu::evaluator(), {20})).empty());
  CHECK(reference.first_difference(taps_of_prompt(widened, scalar::evaluate, {20})).empty());
}

}  // namespace step5
