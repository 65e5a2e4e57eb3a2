#include <catch2/catch.hpp>
#include <random>

#include "ref_cpu/formats/dot16.hpp"
#include "ref_cpu/formats/math64.hpp"
#include "ref_cpu/scalar/indexer.hpp"
#include "ref_cpu/scalar/rope.hpp"
#include "ref_cpu/vector/product.hpp"

namespace step5 {
namespace {

/// Every finite code must survive a round trip, and every midpoint must go to the even code.
template <class Encode, class Decode>
void check_format(int finite_codes, int sign_bit, Encode encode, Decode decode) {
  for (int code = 0; code < finite_codes; ++code) {
    const float value = decode(code);
    REQUIRE(encode(value) == code);
    REQUIRE(decode(code | sign_bit) == -value);
    if (code == 0) continue;
    REQUIRE(encode(-value) == (code | sign_bit));
    const float midpoint = decode(code - 1) / 2 + value / 2;
    REQUIRE(encode(midpoint) == code / 2 * 2);
    REQUIRE(encode(std::nextafter(midpoint, value)) == code);
    REQUIRE(encode(std::nextafter(midpoint, 0.0F)) == code - 1);
  }
}

double ulps_off(float found, double exact) {
  return std::abs(found - exact) / std::ldexp(1.0, std::ilogb(exact) - 23);
}

}  // namespace

TEST_CASE("narrow formats round to nearest, ties to even") {
  check_format(0x7F80, 0x8000, encode_bf16, decode_bf16);
  check_format(0x7F, 0x80, encode_e4m3, decode_e4m3);
  check_format(8, 8, encode_e2m1, decode_e2m1);
  CHECK(decode_e4m3(1) == 0x1p-9F);
  CHECK(decode_e4m3(0x7E) == 448);
  const std::vector<float> e2m1{0, 0.5, 1, 1.5, 2, 3, 4, 6};
  for (int code = 0; code < 8; ++code) CHECK(decode_e2m1(code) == e2m1[code]);
}

TEST_CASE("overflow and NaN have one meaning") {
  CHECK(fp8(1e9F) == 448);
  CHECK(fp8(-infinity()) == -448);
  CHECK(encode_e2m1(100) == 7);
  CHECK(bf(0x1.FFp127F) == infinity());
  for (const std::uint32_t bits : {0x7F800001U, 0xFFFFFFFFU, 0x7FFFFFFFU}) {
    const float nan = float_from(bits);
    CHECK(bits_of(bf(nan)) == canonical_nan_bits);
    CHECK(bits_of(fp8(nan)) == canonical_nan_bits);
    for (const float result : {maximum(nan, 1), maximum(1, nan), minimum(nan, 1), minimum(1, nan),
                               clamp(nan, -7, 7), exponential(nan), sigmoid(nan)}) {
      CHECK(is_nan(result));
    }
  }
}

TEST_CASE("exp is within one ulp of FP64, and sigmoid within three") {
  double worst_exp = 0;
  double worst_sigmoid = 0;
  for (std::uint32_t bits = 0; bits <= bits_of(87.0F); bits += 499) {
    for (const float x : {float_from(bits), -float_from(bits)}) {
      worst_exp = std::max(worst_exp, ulps_off(exponential(x), std::exp(double{x})));
      worst_sigmoid = std::max(worst_sigmoid, ulps_off(sigmoid(x), 1 / (1 + std::exp(-double{x}))));
    }
  }
  CHECK(worst_exp < 1);
  CHECK(worst_sigmoid < 3);
  CHECK(exponential(0) == 1);
  CHECK(exponential(-infinity()) == 0);
  CHECK(ulps_off(exponential(88.72283F), std::exp(double{88.72283F})) < 1);
  CHECK(exponential(88.72284F) == infinity());
  CHECK(sigmoid(-200) == 0);
  CHECK(sigmoid(200) == 1);
}

TEST_CASE("RoPE tables agree with the C library's FP64") {
  for (const Rope rope : {Rope{192, 1e4}, Rope{64, 1e7}, Rope{32, 1e7}}) {
    const RopeTable table(rope);
    for (Index j = 0; j < rope.span / 2; ++j) {
      const float exponent = static_cast<float>(2 * j) * (1.0F / static_cast<float>(rope.span));
      const float frequency = 1 / static_cast<float>(std::pow(double{rope.theta}, exponent));
      REQUIRE(table.frequencies()[j] == frequency);
      for (const Index position : {0, 1, 4104, 1048575}) {
        const double angle = static_cast<float>(position) * frequency;
        REQUIRE(sine_cosine(angle).sine == Approx(std::sin(angle)).margin(1e-15).epsilon(0));
        REQUIRE(table.at(position)[j].cosine == bf(static_cast<float>(std::cos(angle))));
      }
    }
  }
}

TEST_CASE("every vector kernel notices when the accumulator takes a sum past 32 bits") {
  // Sixteen of the largest products make 63.501, and 64 is 2^31 units.
  const float largest = decode_bf16(0x3FFF);
  const float sign = GENERATE(1.0F, -1.0F);
  const float acc = sign * GENERATE(0.25F, 0.4990234375F, 0.5F, 1.9999999F);
  const std::vector a(dot16_width, sign * largest);
  const std::vector b(dot16_width, largest);
  for (const cpu::PanelKernel* kernel : cpu::available_kernels()) {
    CHECK(cpu::dot16_on(*kernel, acc, a, b) == dot16(acc, a.data(), b.data()));
  }
}

TEST_CASE("every vector kernel gives dot16's bits for any operands") {
  std::mt19937 random(1);
  const auto below = [&](Index count) { return static_cast<Index>(random() % count); };
  for (int trial = 0; trial < 120; ++trial) {
    // Ordinary values, sums near 32 bits, any finite value, and any bits at all.
    const auto draw = [&](Index count) {
      std::vector<float> values(count);
      for (float& value : values) {
        const Index codes[] = {below(2) << 15 | (0x3C00 + below(0x500)), 0x3FFF - below(2),
                               below(2) << 15 | below(0x5F00), below(0x10000)};
        value = trial % 4 != 1 && below(8) == 0 ? 0 : decode_bf16(codes[trial % 4]);
      }
      return values;
    };
    const Index rows = trial % 3 == 0 ? 1 : 1 + below(40);  // one row has a path of its own
    const Index outputs = 1 + below(40);
    const Index columns = 1 + below(300);
    const std::vector<float> x = draw(rows * columns);
    const std::vector<float> w = draw(outputs * columns);
    for (const cpu::PanelKernel* kernel : cpu::available_kernels()) {
      const std::vector<float> y =
          cpu::multiply(*kernel, cpu::PackedRows(x, columns), make_matrix(DType::bf16, w, columns));
      Index differing = 0;
      for (Index i = 0; i < rows * outputs; ++i) {
        const float expected = chain(&x[i / outputs * columns], &w[i % outputs * columns], columns);
        differing += bits_of(y[i]) != bits_of(expected) && !(is_nan(y[i]) && is_nan(expected));
      }
      INFO(kernel->name << ", trial " << trial);
      REQUIRE(differing == 0);
    }
  }
}

TEST_CASE("every vector kernel reads each E4M3 code, and overlooks zero weights") {
  std::vector<std::byte> codes(256);
  for (int code = 0; code < 256; ++code) codes[code] = static_cast<std::byte>(code);
  const Matrix each_code{DType::e4m3, 256, 1, codes.data()};
  for (const cpu::PanelKernel* kernel : cpu::available_kernels()) {
    INFO(kernel->name);
    const std::vector<float> y = cpu::multiply(*kernel, cpu::PackedRows({{1.0F}}, 1), each_code);
    for (int code = 0; code < 256; ++code) {
      REQUIRE((is_nan(decode_e4m3(code)) ? is_nan(y[code]) : y[code] == decode_e4m3(code)));
    }
    // A large input meets a zero, beside products that lose bits if it sets their alignment.
    for (int exponent = 20; exponent < 128; ++exponent) {
      const std::vector<float> x{std::ldexp(1.0F, exponent), 0x1.fep-50F, 0x1.fep-50F};
      const std::vector<float> w{0, 0x1.fep-38F, 0x1.fep-49F};
      const Matrix row = make_matrix(DType::bf16, w, 3);
      REQUIRE(cpu::multiply(*kernel, cpu::PackedRows(x, 3), row)[0] ==
              chain(x.data(), w.data(), 3));
    }
  }
}

TEST_CASE("radix selection equals a stable sort") {
  std::mt19937 random(2);
  const std::vector<float> few{0.0F, -0.0F, 1, 1.0000001F, -1, -1e-40F, 3e38F, -infinity()};
  for (int trial = 0; trial < 200; ++trial) {
    std::vector<float> scores(1 + random() % 300);
    for (float& score : scores) {
      score =
          trial % 2 == 0 ? few[random() % few.size()] : std::normal_distribution<float>()(random);
    }
    const auto keep = static_cast<Index>(1 + random() % 200);
    std::vector<Index> expected = position_range(0, std::ssize(scores));
    std::ranges::stable_sort(expected, [&](Index a, Index b) { return scores[a] > scores[b]; });
    expected.resize(std::min(keep, std::ssize(expected)));
    std::ranges::sort(expected);
    REQUIRE(scalar::radix_top(scores, keep) == expected);
  }
}

}  // namespace step5
