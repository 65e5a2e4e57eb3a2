// The benchmark's lines for a whole model on the GPU, by the host's clock.
#include "fixtures/fixtures.hpp"
#include "ref_cpu/base/error.hpp"
#include "ref_cuda/cuda.hpp"
#include "tools/bench/gpu.hpp"
#include "tools/bench/pass_floor.hpp"

namespace step5::bench {
namespace {

constexpr double milliseconds = 1e3;

struct Phases {
  Measurement prefill;
  Measurement decode;
};

Phases time_phases(const Gpu& gpu, Engine& engine, Index prompt) {
  const Model& model = engine.model();
  const std::vector<Token> tokens = random_tokens(model.config, default_seed, prompt + repeats);
  const auto feed = [&](Index count) {
    return engine.feed(std::span(tokens).subspan(engine.position(), count));
  };

  // The prefill and decode kernels must agree, which also loads the weights and warms both up.
  engine.reset();
  const std::vector<float> at_once = feed(prompt);
  engine.reset();
  feed(prompt - 1);
  if (feed(1) != at_once) {
    throw EnvironmentError("the cuda engine's prefill and decode bits differ at {} tokens", prompt);
  }

  const double prefill = median_seconds(
      repeats, [&] { feed(prompt); }, [&] { engine.reset(); });
  const double decode = median_seconds(repeats, [&] { feed(1); });
  return {{.work = fmt::format("cuda wide, prefill of {} tokens", prompt),
           .unit = "ms",
           .ours = milliseconds * prefill,
           .floor = milliseconds * pass_floor(model, gpu.ceilings(), 0, prompt)},
          {.work = fmt::format("cuda wide, one decode step at {} tokens", prompt),
           .unit = "ms",
           .ours = milliseconds * decode,
           .floor = milliseconds * pass_floor(model, gpu.ceilings(), prompt, 1)}};
}

Measurement beside(Measurement line, std::string peer, double peers) {
  line.peer = std::move(peer);
  line.peers = peers;
  return line;
}

}  // namespace

std::vector<Measurement> cuda_model(Gpu& gpu) {
  constexpr Index short_prompt = 4096;
  constexpr Index times_longer = 8;
  const Model model = fixture_model("wide");
  const auto engine = cuda::make_engine(model);
  Phases near = time_phases(gpu, *engine, short_prompt);
  Phases far = time_phases(gpu, *engine, times_longer * short_prompt);

  near.prefill.most_time = 35 * h100.operations / gpu.ceilings().operations;
  near.decode.most_time = 1.5 * h100.bytes / gpu.ceilings().bytes;
  far.prefill.least_speedup = 1 / 1.5;
  far.decode.least_speedup = 1 / 1.1;
  const std::string vendor = "vendor reference on an H100, not rerun";
  return {beside(near.prefill, vendor, 407), beside(near.decode, vendor, 66),
          beside(far.prefill, "itself at 4096, for each token", times_longer * near.prefill.ours),
          beside(far.decode, "itself at 4096", near.decode.ours)};
}

}  // namespace step5::bench
