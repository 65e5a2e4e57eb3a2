// The benchmark's line for the vision tower, by the host's clock.
#include "fixtures/fixtures.hpp"
#include "golden/images.hpp"
#include "ref_cpu/base/error.hpp"
#include "ref_cpu/checkpoint/parts.hpp"
#include "ref_cpu/vector/cpu.hpp"
#include "ref_cuda/cuda.hpp"
#include "tools/bench/gpu.hpp"

namespace step5::bench {

std::vector<Measurement> vision_tower(Gpu& gpu) {
  constexpr Index pixels = 728;
  constexpr double operations = 11.6e12;
  const Model shallow = tower_of(fixture_model("lean-vision"), pixels);
  const Rows patches = placed(random_tile(default_seed, pixels), shallow.config, {});
  const Rows expected = make_host_engine(shallow, cpu::evaluator())->encode(patches);
  const Rows found = cuda::make_engine(shallow)->encode(patches);
  if (!std::ranges::equal(found.values(), expected.values()))
    throw EnvironmentError("the cuda tower's bits differ from the cpu's");

  const Model model = tower_of(open_model("synth:lean-vision:vision_config.layers=47"), pixels);
  const auto engine = cuda::make_engine(model);
  engine->encode(patches);
  Measurement line{.work = "cuda tower, one 728-pixel tile from and to the host",
                   .unit = "µs",
                   .ours = 1e6 * median_seconds(repeats, [&] { engine->encode(patches); }),
                   .floor = 1e6 * floor_seconds(gpu.ceilings(), 0, operations),
                   .least_speedup = 1 / 1.5};
  gpu.add_peer(line, "tower", "hf_tower.py");
  return {line};
}

}  // namespace step5::bench
