// Runs each fuzz target for a moment, without libFuzzer.
#include <catch2/catch.hpp>

#include "ref_cpu/base/error.hpp"
#include "tools/fuzz/mutator.hpp"
#include "tools/fuzz/target.hpp"

namespace step5::fuzz {
namespace {

constexpr std::size_t mutants_for_each_target = 100;

const std::pair<std::string_view, const Target*> named_targets[] = {{"safetensors", &safetensors},
                                                                    {"config", &config},
                                                                    {"shard_index", &shard_index},
                                                                    {"trace", &trace},
                                                                    {"tokenizer", &tokenizer},
                                                                    {"tool_calls", &tool_calls},
                                                                    {"port_reply", &port_reply},
                                                                    {"progress", &progress},
                                                                    {"torch_file", &torch_file},
                                                                    {"gguf", &gguf},
                                                                    {"server_reply", &server_reply},
                                                                    {"profile", &profile},
                                                                    {"job", &job},
                                                                    {"others", &others}};

bool is_accepted(const Target& target, const std::string& input) {
  try {
    target.run(input);
    return true;
  } catch (const InputError&) {
    return false;
  }
}

}  // namespace

TEST_CASE("each fuzz target accepts its seeds, and accepts or refuses their mutants") {
  for (const auto& [name, target] : named_targets) {
    CAPTURE(name);
    const Seeds seeds = target->seeds();
    REQUIRE(!seeds.empty());
    for (const std::string& seed : seeds) {
      INFO(printable(seed));
      CHECK_NOTHROW(target->run(seed));
    }

    std::minstd_rand random(1);
    std::size_t accepted = 0;
    for (std::size_t i = 0; i < mutants_for_each_target; ++i) {
      const std::string mutant = mutate(seeds[i % seeds.size()], random);
      INFO(printable(mutant));
      CHECK_NOTHROW(accepted += is_accepted(*target, mutant) ? 1 : 0);
    }
    CHECK(accepted > 0);  // or nothing behind the first checks was reached
  }
}

}  // namespace step5::fuzz
