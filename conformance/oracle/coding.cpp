#include "conformance/oracle/oracle.hpp"

namespace step5::oracle {
namespace {

/// The scale that maps the largest magnitude to `top`.
Uncertain scale_for(std::span<const Uncertain> x, double top) {
  const Uncertain largest = std::ranges::max(x, {}, [](Uncertain v) { return std::abs(v.value); });
  const float size = std::max(static_cast<float>(std::abs(largest.value)), least_magnitude);
  return {size * (1.0F / static_cast<float>(top)), largest.variance / square(top),
          largest.reach / top};
}

/// A port may divide where scale_for() multiplies by a reciprocal: three roundings between them.
Uncertain regrouped(Uncertain scale) { return scale.off_by(1.5 * fp32_error * scale.value); }

/// 1, with the relative error of 1 / x. A coarse scale can fall by a whole step, so first order
/// will not do.
Uncertain inverse_drift(Uncertain x) {
  const double least = std::max(x.value - x.limit(), x.value / 2);
  return {1, x.variance / square(least), x.reach / least};
}

/// Ports reach x / divisor by different routes, so a value within a few ulps of a tie may round
/// either way.
void code_block(const Arithmetic& a, Format codes, Uncertain divisor, Uncertain scale,
                std::span<Uncertain> block) {
  for (Uncertain& value : block) {
    Uncertain scaled = value * inverse_drift(divisor) * (1.0F / static_cast<float>(divisor.value));
    scaled.value = static_cast<float>(scaled.value);
    const Uncertain code = a.round(scaled.off_by(fp32_error * std::abs(scaled.value)), codes);
    value = code.variance == 0 && scale.variance == 0 ? code.value * scale.value : code * scale;
  }
}

}  // namespace

void Arithmetic::encode(const Coding& coding, std::span<Uncertain> x) const {
  if (coding.is_none()) return quantized(x);
  const Format codes = pinned(coding.codes);
  Uncertain global = coding.global_scale.value_or(0);
  if (!coding.global_scale) {
    global = regrouped(scale_for(x, codes.saturation * coding.scale.saturation));
  }
  if (coding.block == 0) {
    if (global.value != 1) return code_block(*this, codes, global, global, x);
    if (codes.digits > e4m3.digits) quantized(x);
    for (Uncertain& value : x) value = round(value, codes);
    return;
  }

  for (Index first = 0; first < std::ssize(x); first += coding.block) {
    const auto block = x.subspan(first, std::min(coding.block, std::ssize(x) - first));
    const Uncertain fitted = scale_for(block, codes.saturation);
    Uncertain scale = fitted;
    if (coding.scale != f32) {
      const Uncertain relative = regrouped(fitted) * inverse_drift(global) * (1 / global.value);
      scale = rounded(relative, coding.scale) * global;
    }
    if (scale.value > 0) {
      code_block(*this, codes, coding.codes_follow_rounding ? scale : fitted, scale, block);
    } else {  // the scale underflowed
      std::ranges::fill(block, Uncertain(0).off_by(scale.reach * codes.saturation));
    }
  }
}

}  // namespace step5::oracle
