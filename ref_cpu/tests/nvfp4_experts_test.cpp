#include "ref_cpu/vector/nvfp4_experts.hpp"

#include <catch2/catch.hpp>
#include <random>

#include "ref_cpu/base/parallel.hpp"
#include "ref_cpu/scalar/scalar.hpp"
#include "ref_cpu/tests/support/nvfp4.hpp"

namespace step5 {
namespace {

Rows normal_row(Index width) {
  std::mt19937 random(5);
  Rows x({0}, width);
  for (float& value : x.values()) value = bf(std::normal_distribution<float>()(random));
  return x;
}

void work_on(cpu::Nvfp4Experts& experts, int threads) {
  set_thread_count(threads);
  parallel_for(threads, [&](Index) { experts.work(); });
  set_thread_count(0);
}

}  // namespace

TEST_CASE("whole NVFP4 experts have the scalar bits, on any number of threads", "[nvfp4]") {
  const Model model =
      testing::in_nvfp4(GENERATE(testing::blockable_model(2), testing::packable_model(2)));
  const auto& [gate, up, down] = model.layers[1].experts;
  const SwiGlu activation{1.5};
  const std::vector ids{5, 0, 3};
  Rows id_row({0}, std::ssize(ids));
  std::ranges::copy(ids, id_row[0].begin());
  const Rows x = normal_row(gate.inputs());
  const Rows gates = scalar::evaluate(ExpertLinear{gate}, {&x, &id_row});
  const Rows ups = scalar::evaluate(ExpertLinear{up}, {&x, &id_row});
  const Rows act = scalar::evaluate(activation, {&gates, &ups});
  const Rows expected = scalar::evaluate(ExpertLinear{down}, {&act, &id_row});

  for (const cpu::PanelKernel* kernel : cpu::available_kernels()) {
    for (const int threads : {1, 2, 7}) {
      cpu::Nvfp4Experts experts(*kernel, {gate, up, activation, down}, x[0], ids);
      work_on(experts, threads);
      for (Index i = 0; i < std::ssize(ids); ++i) {
        INFO(model.name << ", " << kernel->name << ", " << threads << " threads, expert " << i);
        REQUIRE(std::ranges::equal(experts.output(i), part(expected[0], i, down.outputs()), {},
                                   bits_of, bits_of));
      }
    }
  }
}

TEST_CASE("an error in any projection ends the experts' work, and is reported", "[nvfp4]") {
  const Model model = testing::in_nvfp4(testing::packable_model(2));
  auto& stored = const_cast<testing::QuantizedWeights&>(
      dynamic_cast<const testing::QuantizedWeights&>(*model.source));
  const std::string spoilt =
      GENERATE("gate_proj.weight_scale", "up_proj.weight_scale_2", "down_proj.weight_scale");
  for (auto& [name, bytes] : stored.tensors) {
    if (name.ends_with("moe." + spoilt)) std::ranges::fill(bytes, std::byte{0xFF});
  }
  const auto& [gate, up, down] = model.layers[1].experts;
  const Rows x = normal_row(gate.inputs());
  for (const int threads : {1, 7}) {
    cpu::Nvfp4Experts experts(cpu::default_kernel(), {gate, up, {7}, down}, x[0], std::array{2, 4});
    work_on(experts, threads);
    CHECK_THROWS_WITH(experts.output(0), Catch::Contains(spoilt + " has"));
  }
}

}  // namespace step5
