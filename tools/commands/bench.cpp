#include "tools/bench/bench.hpp"

#include <fmt/core.h>

#include <memory>

#include "ref_cuda/cuda.hpp"
#include "tools/commands/commands.hpp"

namespace step5::commands {
namespace {

void print(const std::vector<bench::Measurement>& results) {
  for (const bench::Measurement& m : results) {
    fmt::print("{:<40}{:>8.2f}{:>9.2f}  {:<19}{}\n", m.work, m.ours, m.peers, m.unit, m.peer);
  }
  std::fflush(stdout);
}

}  // namespace

Action bench(Command& command) {
  command.describe("Measure the back ends' speed, each beside a peer", "step5 bench");
  const auto tokenizer = std::make_shared<std::string>("synth:mini");
  const auto python = std::make_shared<std::string>("python3");
  command.add("--tokenizer", *tokenizer, "A tokenizer.json (default: the synthetic one)")
      .value("FILE");
  command.add("--python", *python, "A Python with the tokenizers package").value("PROGRAM");
  return [tokenizer, python] {
    fmt::print("{:<40}{:>8}{:>9}  {:<19}{}\n", "work (medians)", "ours", "peer's", "unit", "peer");
    print(bench::cpu_products());
    print(bench::conversion());
    print(bench::text_layer(*tokenizer, *python));
    if (const std::string obstacle = cuda::unavailable_reason(); !obstacle.empty()) {
      fmt::print("cuda: skipped, {}\n", obstacle);
      return exit_passed;
    }
    print(bench::cuda_model());
    fmt::print("device: {}\n", cuda::describe_device().name);
    return exit_passed;
  };
}

}  // namespace step5::commands
