#include "conformance/port/style.hpp"

#include <fmt/core.h>

#include <array>

namespace step5::port {

std::string Style::describe() const {
  constexpr std::array<const char*, 4> sums{"sequential", "16-lane", "split", "truncating"};
  return fmt::format("{} sums, tiles of {}, RoPE ±{} ulp{}{}", sums.at(static_cast<int>(summation)),
                     attention_tile, rope_ulps, fp8_accumulator ? ", 13-bit FP8" : "",
                     rounds_weights ? "" : ", e unrounded");
}

Style random_style(Seed seed) {
  const std::uint64_t key = distribution(seed, "style", 0, 0).key;
  Index draws = 0;
  const auto below = [&](int count) { return static_cast<int>(random_bits(key, draws++) % count); };
  return {.seed = seed,
          .summation = static_cast<Summation>(below(4)),
          .fp8_accumulator = below(2) == 0,
          .divides_by_scale = below(2) == 0,
          .attention_tile = Index{8} << 2 * below(4),
          .rounds_weights = below(4) != 0,
          .rope_ulps = 3 * below(4),
          .reverses_slots = below(2) == 0,
          .keeps_fp32_angles = below(2) == 0,
          .rounds_before_bias = below(2) == 0,
          .shifts_stages = below(2) == 0};
}

}  // namespace step5::port
