#include "ref_cpu/vector/nvfp4_input.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>

#include "ref_cpu/base/clones.hpp"
#include "ref_cpu/formats/dot16.hpp"

namespace step5::cpu {
namespace {

// Within these exponents of the inputs no step overflows or underflows.
constexpr int least_input = -60;
constexpr int most_input = 40;

/// A multiple stays under 2^14, so that its high byte has room to be rounded up.
constexpr int multiple_bits = 13;

/// The accumulators grow as the root of the inputs' sum of squares, and the quantum is that over
/// about 2^this. A finer one is outgrown in more steps, and a coarser one leaves more inputs to be
/// cut one by one. The choice changes the speed alone.
constexpr int quantum_bits = 34;

int exponent_of(float x) { return static_cast<int>(bits_of(x) >> 23 & 0xFF) - 127; }
float power_of_two(int exponent) {
  return float_from(static_cast<std::uint32_t>(exponent + 127) << 23);
}

void store_even_then_odd(const std::array<std::int8_t, dot16_width>& bytes, std::int8_t* to) {
  using Sixteen [[gnu::vector_size(dot16_width)]] = std::int8_t;
  const auto all = std::bit_cast<Sixteen>(bytes);
  const Sixteen sorted =
      __builtin_shufflevector(all, all, 0, 2, 4, 6, 1, 3, 5, 7, 8, 10, 12, 14, 9, 11, 13, 15);
  std::memcpy(to, &sorted, sizeof sorted);
}

/// False if the kernel cannot take these inputs. `squares` is the row's sum so far.
bool pack_inputs(const float* x, float& squares, Nvfp4Step& step) {
  int most = least_input;
  int least = most_input;
#pragma GCC unroll 1  // left as loops, these are vectorised
  for (int k = 0; k < dot16_width; ++k) {
    most = std::max(most, exponent_of(x[k]));
    least = std::min(least, x[k] == 0 ? most_input : exponent_of(x[k]));
  }
  const int origin = most - most_input_rank / 2;
  if (most > most_input || least < std::max(least_input, origin)) return false;

  std::array<float, 4> partial{};
  for (int k = 0; k < dot16_width; ++k) partial[k % 4] += x[k] * x[k];
  squares += (partial[0] + partial[1]) + (partial[2] + partial[3]);
  const int quantum = std::max(most - multiple_bits, (exponent_of(squares) - quantum_bits) >> 1);

  std::array<std::int8_t, dot16_width> ranks;
  std::array<std::int8_t, dot16_width> high;
  std::array<std::int8_t, dot16_width> low;
  std::int32_t sum = 0;
  std::uint32_t too_fine = 0;
#pragma GCC unroll 1
  for (int k = 0; k < dot16_width; ++k) {
    const float quanta = x[k] * power_of_two(-quantum);
    const auto whole = static_cast<int>(quanta);
    const bool is_multiple = static_cast<float>(whole) == quanta;
    const int multiple = is_multiple ? whole : 0;
    ranks[k] = static_cast<std::int8_t>(x[k] == 0 ? no_rank : 2 * (exponent_of(x[k]) - origin));
    high[k] = static_cast<std::int8_t>((multiple + 128) >> 8);
    low[k] = static_cast<std::int8_t>(multiple);
    sum += multiple;
    too_fine |= (is_multiple ? 0U : 1U) << k;
  }
  store_even_then_odd(ranks, step.ranks);
  store_even_then_odd(high, step.high);
  store_even_then_odd(low, step.low);
  step.quantum = power_of_two(quantum);
  step.sum = sum;
  step.too_fine = too_fine;
  step.rank_origin = power_of_two(origin);
  return true;
}

STEP5_CLONES std::vector<Nvfp4Step> steps_of(std::span<const float> x) {
  if (std::ssize(x) % nvfp4_run != 0) return {};
  std::vector<Nvfp4Step> steps(x.size() / dot16_width);
  float squares = 0;
  for (std::size_t i = 0; i < steps.size(); ++i) {
    if (!pack_inputs(&x[i * dot16_width], squares, steps[i])) return {};
  }
  return steps;
}

}  // namespace

Nvfp4Input::Nvfp4Input(std::span<const float> x) : values(x), steps(steps_of(x)) {}

}  // namespace step5::cpu
