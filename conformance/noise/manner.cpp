#include "conformance/noise/manner.hpp"

#include "conformance/oracle/grid.hpp"
#include "ref_cpu/base/parallel.hpp"

namespace step5::noise {
namespace {

constexpr auto ulp = static_cast<float>(oracle::fp32_error);

}  // namespace

fp32::Rounding Step::rounding(oracle::Format specified) const {
  return manner.is_smooth ? fp32::Rounding{} : rounding_of(recipe->actual(specified));
}

fp32::Shake Step::last_bits() const {
  return key == 0 ? fp32::Shake{} : fp32::Shake{key, 4 * ulp * manner.boost};
}

// The oracle's variances are multiples of sum² + Σ term². A row's mean square stands for the
// second.
fp32::Shake Step::summation(Index count, const oracle::Coding& input,
                            oracle::AllReduce reduce) const {
  if (key == 0) return {};
  const Index chain = oracle::fp8_chain_of(input, count);
  const double variance =
      oracle::Summation{count, chain, reduce}.variance(1, 0) +
      (oracle::square(manner.boost) - 1) * oracle::accumulation_variance(count, 1, 0);
  // Uniform over ±r(|x| + mean |x|) has the variance 1.15 r² x² on average; x² + Σ term² is 2 x².
  const auto reach = static_cast<float>(std::sqrt(variance * 2 / 1.15));
  // Hopper's FP8 instruction cuts its sum to 14 bits, toward zero, after every 32 terms.
  return {key, reach, reach, static_cast<float>(chain) / 32 * 0x1p-14F};
}

fp32::Shake Step::before_e4m3() const { return {key, (manner.boost - 1) * 0x1p-8F}; }

fp32::Shake Step::attention_weights(oracle::Format type) const {
  if (key == 0) return {};
  // Half a step is between 2^−digits and half of that, relative to the value.
  return {key, std::ldexp(0.75F, -recipe->actual(type).digits) + 4 * ulp};
}

std::vector<float> Step::frequencies(const oracle::ops::Norm& op) const {
  std::vector<float> exact = op.frequencies;
  // The first is 1 however it is computed. Queries and keys share a table, so the key is not used.
  for (int j = 1; key != 0 && j < std::ssize(exact); ++j) {
    const auto ulps = static_cast<float>(op.angle_error(j));
    exact[j] += exact[j] * ulps * ulp * fp32::jitter(manner.seed, j, 0);
  }
  return exact;
}

Positions Step::rope_positions(const oracle::ops::Norm& op) const {
  const Index hidden = op.hides_offset && key != 0 ? 1 + manner.seed % 61 : 0;
  return shifted(positions, op.position_offset + hidden);
}

Rows Step::turns(const oracle::ops::GridRope& op) const {
  // The rounding of an angle is no noise, so even a smooth rerun has it.
  const fp32::Rounding of_angle = rounding_of(recipe->actual(op.angles));
  const fp32::Rounding of_table = rounding(op.table);
  Rows table(positions, 2 * op.pairs());
  parallel_for(table.size(), [&](Index row) {
    for (int j = 0; j < op.pairs(); ++j) {
      const float error =
          key == 0 ? 0
                   : static_cast<float>(op.angle_error(j)) *
                         fp32::jitter(manner.seed, j % static_cast<int>(op.frequencies.size()), 0);
      const SineCosine turn =
          taylor::sine_cosine(of_angle(op.angle(positions[row], j) * (1 + error)));
      table[row][j] = of_table(static_cast<float>(turn.cosine));
      table[row][op.pairs() + j] = of_table(static_cast<float>(turn.sine));
    }
  });
  return table;
}

fp32::Shake Step::roughened(fp32::Shake shake) const {
  // No engine keeps its residual, or its router's output, in less than BF16.
  const bool stays_wide = recipe->output == oracle::f32 || role_of(tap) == Tap::attn_residual ||
                          role_of(tap) == Tap::out;
  const float roughness = stays_wide ? std::min(manner.roughness, 0x1p-8F) : manner.roughness;
  shake.relative = std::hypot(shake.relative, roughness);
  return shake;
}

}  // namespace step5::noise
