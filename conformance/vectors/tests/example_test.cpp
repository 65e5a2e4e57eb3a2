// How to test kernels of your own. Copy this file, put your kernels in place of the first two
// functions, and link step5_vectors and a Catch2 main.
#include <algorithm>
#include <bit>
#include <catch2/catch.hpp>
#include <cmath>
#include <numeric>

#include "conformance/vectors/vectors.hpp"

namespace my_engine {

float to_bf16(float x) {
  const auto bits = std::bit_cast<std::uint32_t>(x);
  return std::bit_cast<float>((bits + 0x7FFF + (bits >> 16 & 1)) & 0xFFFF0000);
}

void swiglu(const float* gate, const float* up, float limit, float* out, std::size_t count) {
  for (std::size_t i = 0; i < count; ++i) {
    const float silu = gate[i] / (1 + std::exp(-gate[i]));
    out[i] = to_bf16(std::min(silu, limit) * std::clamp(up[i], -limit, limit));
  }
}

/// Fills `topk` places with the best candidates, in any order, and then with −1.
void top_k(const float* scores, std::int64_t candidates, std::int64_t topk, std::int32_t* out) {
  std::vector<std::int32_t> ids(candidates);
  std::iota(ids.begin(), ids.end(), 0);
  std::stable_sort(ids.begin(), ids.end(), [&](int a, int b) { return scores[a] > scores[b]; });
  ids.resize(topk, -1);
  std::copy(ids.begin(), ids.end(), out);
}

}  // namespace my_engine

TEST_CASE("my SwiGLU passes the bundled cases") {
  for (const std::string& id : step5::vectors::case_ids({.patterns = {"swiglu"}})) {
    const step5::vectors::Case test = step5::vectors::make_case(id);
    const std::vector<float> gate = test.input("gate").floats();
    const std::vector<float> up = test.input("up").floats();
    std::vector<float> out(gate.size());
    my_engine::swiglu(gate.data(), up.data(), test.number("limit"), out.data(), out.size());

    const step5::vectors::Result result = judge(test, out);
    INFO(result);
    CHECK(result.passes());
  }
}

TEST_CASE("my selector passes the quick cases") {
  for (const std::string& id : step5::vectors::case_ids({{"select-regions"}, "quick"})) {
    const step5::vectors::Case test = step5::vectors::make_case(id);
    const std::vector<float> scores = test.input("scores").floats();
    const std::vector<std::int32_t> positions = test.input("positions").integers();
    const std::vector<std::int64_t>& shape = test.input("scores").shape;  // rows, groups, regions
    const std::int64_t topk = test.count("topk");
    std::vector<std::int32_t> out(shape[0] * shape[1] * topk);
    for (std::int64_t list = 0; list < shape[0] * shape[1]; ++list) {
      const std::int64_t candidates = positions[list / shape[1]] / test.count("region");
      my_engine::top_k(&scores[list * shape[2]], candidates, topk, &out[list * topk]);
    }

    const step5::vectors::Result result = judge(test, out);
    INFO(result);
    CHECK(result.passes(step5::Verdict::exact));
  }
}

TEST_CASE("a case of my own shows what goes wrong without the limit") {
  using step5::vectors::Tensor;
  const std::vector<float> gate{0.5F, -2, 9, 30};
  const std::vector<float> up{1, 12, -3, 0.25F};
  const step5::vectors::Case test{.op = "swiglu",
                                  .settings = {{"limit", 7}},
                                  .inputs = {{"gate", Tensor::of(step5::DType::bf16, {1, 4}, gate)},
                                             {"up", Tensor::of(step5::DType::bf16, {1, 4}, up)}}};
  std::vector<float> out(4);
  my_engine::swiglu(gate.data(), up.data(), INFINITY, out.data(), out.size());

  const step5::vectors::Result result = judge(test, out);
  CHECK(result.verdict == step5::Verdict::wrong);
  CHECK(result.causes == std::vector<std::string>{"swiglu-no-clamp"});
}
