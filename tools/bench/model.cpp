// The benchmark's lines for a whole model on the GPU.
#include "fixtures/fixtures.hpp"
#include "ref_cpu/base/error.hpp"
#include "ref_cuda/cuda.hpp"
#include "tools/bench/bench.hpp"

namespace step5::bench {

std::vector<Measurement> cuda_model() {
  constexpr Index prompt = 4096;
  const Model model = fixture_model("wide");
  const std::vector<Token> tokens = random_tokens(model.config, default_seed, prompt + repeats + 1);
  const auto engine = cuda::make_engine(model);
  const auto feed = [&](Index count) {
    return engine->feed(std::span(tokens).subspan(engine->position(), count));
  };

  // The prefill and decode kernels must agree, which also loads the weights and warms both up.
  const std::vector<float> at_once = feed(prompt);
  engine->reset();
  feed(prompt - 1);
  if (feed(1) != at_once)
    throw EnvironmentError("the cuda engine's prefill and decode bits differ");

  const double prefill = median_seconds(
      repeats, [&] { feed(prompt); }, [&] { engine->reset(); });
  const double decode = median_seconds(repeats, [&] { feed(1); });
  const std::string peer = "vendor reference on an H100, not rerun";
  return {{"cuda wide, prefill of 4096 tokens", "ms", 1e3 * prefill, peer, 407},
          {"cuda wide, one decode step after it", "ms", 1e3 * decode, peer, 66}};
}

}  // namespace step5::bench
