#include "conformance/oracle/oracle.hpp"
#include "ref_cpu/base/error.hpp"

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

double power_of_two_scale(const Coding& coding, std::span<const Uncertain> block) {
  const double largest = scale_for(block, 1).value;
  const double top = coding.codes.saturation;
  return std::exp2(coding.fit == ScaleFit::power_above
                       ? std::ceil(std::log2(largest / top))
                       : static_cast<double>(std::ilogb(largest) - std::ilogb(top)));
}

/// For the fits that use every integer code, and not only those that lie evenly about zero.
void code_unevenly(const Arithmetic& a, const Coding& coding, std::span<Uncertain> block) {
  constexpr Format integers{12, 11};
  const double top = coding.codes.saturation;
  const Uncertain peak = std::ranges::max(block, {}, [](Uncertain v) { return std::abs(v.value); });
  const bool is_signed = coding.fit == ScaleFit::signed_peak;
  const double sign = is_signed && peak.value > 0 ? -1 : 1;
  for (Uncertain& value : block) value.value *= sign;

  const auto [low, high] = std::ranges::minmax(block, {}, &Uncertain::value);
  const Uncertain step = is_signed ? low * (-1 / (top + 1)) : (high - low) * (1 / (2 * top + 1));
  if (!(step.value > least_magnitude)) return;
  const Uncertain scale = coding.scale == f32 ? step : rounded(step, coding.scale);
  const bool has_offset = coding.fit == ScaleFit::range;
  for (Uncertain& value : block) {
    if (has_offset) value = value - low;
    if (is_signed) value.value = std::min(value.value, top * step.value);
  }
  code_block(a, integers, coding.codes_follow_rounding && scale.value > 0 ? scale : step, scale,
             block);
  for (Uncertain& value : block) {
    if (has_offset) value = value + rounded(low, coding.scale);
    value.value *= sign;
  }
}

}  // namespace

void rotate_by_hadamard(std::span<Uncertain> x, Index size) {
  if (std::ssize(x) % size != 0) {
    throw InputError(
        "a Hadamard rotation of {} values is declared, expected a size that divides {}", size,
        x.size());
  }
  for (Index half = 1; half < size; half *= 2) {
    for (Index i = 0; i < std::ssize(x); ++i) {
      if ((i & half) != 0) continue;
      const Uncertain first = x[i];
      x[i] = first + x[i + half];
      x[i + half] = first - x[i + half];
    }
  }
  for (Uncertain& value : x) value = value * (1 / std::sqrt(static_cast<double>(size)));
}

std::vector<Coding> four_bit_codings() {
  std::vector<Coding> codings{{int4, 32, f16, true}, q4_0_blocks,  q4_1_blocks,
                              nvfp4_blocks,          mxfp4_blocks, {e2m1, 16, e4m3, true}};
  for (const ScaleFit fit : {ScaleFit::peak, ScaleFit::range, ScaleFit::zero_point}) {
    for (const Index block : {Index{32}, Index{64}, whole_row})
      codings.push_back({.codes = int4, .block = block, .fit = fit});
  }
  return codings;
}

void encode_exact(const Coding& coding, std::span<float> x) {
  std::vector<Uncertain> values(x.begin(), x.end());
  Arithmetic{Recipe{}}.encode(coding, values);
  std::ranges::transform(values, x.begin(), &Uncertain::value);
}

void Arithmetic::encode(const Coding& coding, std::span<Uncertain> x) const {
  if (coding.is_none()) return quantized(x);
  if (coding.hadamard > 0) {
    rotate_by_hadamard(x, coding.hadamard);
    encode(coding.rotated(0), x);
    return rotate_by_hadamard(x, coding.hadamard);
  }
  const Format codes = pinned(coding.codes);
  if (codes.digits > e4m3.digits) quantized(x);  // an approximate port may be coarser than it says
  Uncertain global = coding.global_scale.value_or(0);
  if (!coding.global_scale) {
    global = regrouped(scale_for(x, codes.saturation * coding.scale.saturation));
  }
  if (coding.block == 0) {
    if (global.value != 1) return code_block(*this, codes, global, global, x);
    for (Uncertain& value : x) value = round(value, codes);
    return;
  }

  for (Index first = 0; first < std::ssize(x); first += coding.block) {
    const auto block = x.subspan(first, std::min(coding.block, std::ssize(x) - first));
    if (coding.fit >= ScaleFit::signed_peak) {
      code_unevenly(*this, coding, block);
      continue;
    }
    const Uncertain fitted = scale_for(block, codes.saturation);
    Uncertain scale = fitted;
    if (coding.has_power_scales()) {
      scale = power_of_two_scale(coding, block);
    } else if (coding.scale != f32) {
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
