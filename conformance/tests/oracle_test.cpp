#include <catch2/catch.hpp>
#include <random>

#include "conformance/replay/score.hpp"
#include "conformance/report/markup.hpp"

namespace step5::oracle {

TEST_CASE("the oracle's grids agree with the reference's roundings") {
  std::mt19937 random(1);
  Index differing = 0;
  for (int i = 0; i < 200'000; ++i) {
    const float x = std::ldexp(static_cast<float>(random() % 4096) - 2048,
                               static_cast<int>(random() % 30) - 24);
    differing += bf16.round(x) != bf(x) || e4m3.round(x) != fp8(x);
  }
  CHECK(differing == 0);
}

TEST_CASE("rounding absorbs a small error, unless it may cross a boundary") {
  const Uncertain inside = rounded(Uncertain(1.001).off_by(1e-6), bf16);
  CHECK(inside.value == 1);
  CHECK(inside.limit() == 0);
  CHECK(rounded(Uncertain(1 + 0x1p-8 - 1e-7).off_by(1e-6), bf16).limit() == 0x1p-7);
}

TEST_CASE("a rotated query's code may fall either way at a tie, even along a key") {
  constexpr Index dim = 64;
  constexpr Coding coding = q8_0_blocks.rotated(dim);
  constexpr double key = 127.0 / 128;
  const Recipe recipe{ops::Attention{
      .heads = {.count = 1, .groups = 1, .dim = dim}, .queries = coding, .keys = coding}};
  // The query and the first key meet in one rotated element. The second key and value are zero.
  const auto admits = [&](double element, double code) {
    Estimates q({1}, dim);
    Estimates keys({0, 1}, dim);
    Estimates values({0, 1}, dim);
    for (Index i = 0; i < dim; ++i) {
      const double second_basis = i % 2 == 0 ? 0.125 : -0.125;
      q[0][i] = 127 * 0.125 + element * second_basis;
      keys[0][i] = key * second_basis;
    }
    values[0][0] = 1;
    const Uncertain y =
        attend(std::get<ops::Attention>(recipe.op), {recipe}, q, keys, values, nullptr)[0][0];
    return std::abs(y.value - logistic(code * key / 8)) <= y.limit();
  };
  CHECK(admits(6.5, 6));
  CHECK(admits(6.5, 7));
  CHECK(admits(6.25, 6));
  CHECK_FALSE(admits(6.25, 7));
}

TEST_CASE("a choice is judged by its margin, and exact ties by the tie rule") {
  const auto noisy = [](double score) { return Uncertain(score).with_noise(1e-4); };
  const Contest close({noisy(3), noisy(1.01), noisy(1), noisy(0)}, 2);
  CHECK(close.winners() == Chosen{0, 1});
  CHECK(std::isfinite(close.worst_inversion({0, 2}).deviations));
  CHECK(std::isinf(close.worst_inversion({0, 3}).deviations));
  REQUIRE(close.alternatives({0, 1}, 10).size() == 1);
  CHECK(close.alternatives({0, 1}, 10).front().chosen == Chosen{0, 2});

  const Contest tied({0.0, 5.0, -0.0, 0.0}, 2);
  CHECK(tied.winners() == Chosen{0, 1});
  CHECK(std::isinf(tied.worst_inversion({1, 3}).deviations));
  CHECK(tied.alternatives({0, 1}, 10).empty());
}

TEST_CASE("too many misses fail a row whose elements are all within their bounds") {
  const Recipe recipe{ops::RoutedSum{}, bf16};
  const std::vector<Uncertain> expected(512, Uncertain(1 + 0x1p-8 - 3e-5).with_noise(1e-10));
  std::vector<float> found(512, 1);
  found[0] = 1 + 0x1p-7F;
  CHECK_FALSE(score_values({recipe}, expected, found, f32).fails());

  std::fill_n(found.begin(), 40, found[0]);
  const RowScore biased = score_values({recipe}, expected, found, f32);
  CHECK(biased.outside.empty());
  CHECK(biased.fails());
}

TEST_CASE("across a gap, an element fails only if it stands out from its row") {
  const Recipe recipe{ops::RoutedSum{}, f32};
  const std::vector<Uncertain> expected(256, Uncertain(1).with_noise(1e-4));
  std::vector<float> found(256, 1.02F);  // two deviations each, as after a flip
  found[0] = 1.08F;
  CHECK(score_values({recipe}, expected, found, f32, false).fails());
  CHECK_FALSE(score_values({recipe}, expected, found, f32, true).fails());

  std::fill(found.begin() + 1, found.end(), 1.005F);
  CHECK(score_values({recipe}, expected, found, f32, true).fails());
}

TEST_CASE("NaN never passes, even where it is expected") {
  const Recipe recipe{ops::RoutedSum{}, bf16};
  CHECK(score_values({recipe}, std::vector<Uncertain>{NAN}, std::vector{NAN}, f32).fails());
}

TEST_CASE("markup stays text") {
  CHECK(escaped("<a b=\"c\">&'\x01\xFF") == "&#60;a b=&#34;c&#34;&#62;&#38;&#39;?\xEF\xBF\xBD");
}

}  // namespace step5::oracle
