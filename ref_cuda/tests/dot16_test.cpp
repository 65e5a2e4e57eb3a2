#include "ref_cpu/formats/dot16.hpp"

#include "ref_cuda/engine/device.hpp"
#include "ref_cuda/engine/probe.hpp"
#include "ref_cuda/tests/support.hpp"

namespace step5::testing {

TEST_CASE("dot16 on the device gives the recorded hardware results") {
  const SafetensorsFile golden = vendor_golden("dot16");
  const std::vector<float> expected = golden.at("result").floats();
  REQUIRE(expected.size() == 20000);
  for (const cuda::Dot16 mode : both_modes) {
    INFO(name_of(mode));
    const std::vector<float> got = cuda::dot16_steps(
        mode, golden.at("acc").floats(), golden.at("a").floats(), golden.at("b").floats());
    CHECK(std::ranges::equal(got, expected, {}, bits_of, bits_of));
  }
}

TEST_CASE("dot16 on the device follows the host on hard cases, infinities and NaNs included") {
  const cuda::Dot16Cases cases = cuda::hard_dot16_cases(100000);
  for (const cuda::Dot16 mode : both_modes) {
    INFO(name_of(mode));
    const std::vector<float> got = cuda::dot16_steps(mode, cases.acc, cases.a, cases.b);
    CHECK(cases.mismatches(got) == 0);
    CHECK(std::ranges::count_if(got, is_nan) > 1000);
    CHECK(std::ranges::count(got, -infinity()) > 1000);
    CHECK(std::ranges::count(got, FP_SUBNORMAL, [](float x) { return std::fpclassify(x); }) > 1000);
  }
}

TEST_CASE("the probe's cases catch tensor cores that add eight products at a time") {
  const auto cases = GENERATE(cuda::hard_dot16_cases(1000), cuda::hard_e4m3_cases(1000));
  std::vector<float> results = cases.acc;
  for (Index i = 0; i < 2 * std::ssize(results); ++i) {
    std::array<float, dot16_width> a{};
    std::array<float, dot16_width> b{};
    std::copy_n(&cases.a[8 * i], 8, a.begin());
    std::copy_n(&cases.b[8 * i], 8, b.begin());
    results[i / 2] = dot16(results[i / 2], a.data(), b.data());
  }
  CHECK(cases.mismatches(results) > 100);
}

TEST_CASE("the start-up probe agrees with a longer one, and Hopper's tensor cores pass it") {
  const cuda::Device device = cuda::describe_device();
  CHECK(device.tensor_cores_match == (cuda::probe_mismatches(20000) == 0));
  const bool is_hopper = device.name.find("H100") != std::string::npos ||
                         device.name.find("H200") != std::string::npos;
  CHECK((device.tensor_cores_match || !is_hopper));
}

}  // namespace step5::testing
