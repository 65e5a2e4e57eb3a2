// The FP32 machines under the checker. conformance/tests/test_layer_outputs.py tests its verdicts.
#include <catch2/catch.hpp>

#include "conformance/backends.hpp"
#include "conformance/check.hpp"
#include "conformance/noise/projector.hpp"
#include "conformance/port/port.hpp"
#include "fixtures/fixtures.hpp"
#include "ref_cpu/base/scratch.hpp"

namespace step5 {

TEST_CASE("long products in FP32 give the oracle's bounds, and use up little of them") {
  const Model model = fixture_model("mini");
  const Weight weight{model.source.get(), {"probe.weight", DType::bf16, {40, 1024}}};
  const oracle::Recipe recipe{oracle::ops::Linear{weight}};
  const double size = GENERATE(1e-25, 1.0, 1e25);
  const bool is_exact = GENERATE(true, false);
  oracle::Estimates x({0, 1, 2}, 1024);
  const Distribution values = distribution(1, "x", 0, 1);
  for (Index i = 0; i < 2 * x.width(); ++i) {  // the last row stays zero
    const oracle::Uncertain exact(size * values(i) * (i == 7 ? 1e4 : 1));
    x.values()[i] = is_exact ? exact : exact.off_by(size * 0x1p-9);
  }

  noise::Workbench bench(nullptr);
  const oracle::Estimates in_fp64 = oracle::evaluate({recipe}, {&x});
  const oracle::Estimates in_fp32 =
      oracle::evaluate({.recipe = recipe, .projector = noise::projector_on(bench)}, {&x});
  double squared_deviations = 0;
  for (Index i = 0; i < std::ssize(in_fp64.values()); ++i) {
    const oracle::Uncertain expected = in_fp64.values()[i];
    const oracle::Uncertain got = in_fp32.values()[i];
    CHECK(got.variance == Approx(expected.variance).epsilon(1e-4));
    CHECK(got.reach == Approx(expected.reach).epsilon(1e-4));
    const double error = got.value - expected.value;
    squared_deviations += error == 0 ? 0 : error * error / expected.variance;
  }
  CHECK(squared_deviations > 0);
  CHECK(squared_deviations / 80 < 0.013);
}

// CTest runs this case alone, so that it can be reported as skipped.
TEST_CASE("a check gives the same report on the device as on the host", "[.device]") {
  if (const std::string reason = unavailable_reason(Backend::cuda); !reason.empty()) {
    std::printf("skipped: %s\n", reason.c_str());
    std::exit(77);
  }
  const Model model = fixture_model("mini");
  const Graph graph(model, 150);
  const std::vector<Token> tokens = random_tokens(model.config, 1, graph.tokens());
  const ScratchFolder folder;
  const Path path = folder.path() / "port.safetensors";
  for (const char* id : {"score-no-relu", "activations-nvfp4", "cache-int8", "rope-table-fp32"}) {
    const port::Run run =
        port::run(graph, tokens, port::random_style(1), {&fault_named(id).variants.front()});
    port::write_trace(graph, tokens, run, port::layer_output, path);
    const Trace trace(path, model.config);
    const auto report_on = [&](Backend backend) {
      const CheckOptions options{.layers = Positions{2, 3}, .machine = make_machine(backend)};
      return json_report(check(model, trace, options), Verdict::conformant);
    };
    INFO(id);
    CHECK(report_on(Backend::cuda) == report_on(Backend::cpu));
  }
}

}  // namespace step5
