// How a port narrows an operand before a product: a cache's type, or quantised activations.
#pragma once

#include <optional>
#include <span>
#include <vector>

#include "conformance/oracle/format.hpp"
#include "ref_cpu/formats/numbers.hpp"

namespace step5::oracle {

/// A block that holds a token's whole input, or a whole head.
constexpr Index whole_row = Index{1} << 40;

/// How a block's scale is chosen. Those from `signed_peak` on are for integer codes.
enum class ScaleFit {
  peak,         ///< the largest magnitude gets the largest code
  power_above,  ///< that scale, raised to a power of two: E8M0
  power_below,  ///< the largest magnitude gets the codes' largest exponent, as in the MX formats
  signed_peak,  ///< the largest magnitude gets the lowest code, whatever its sign
  range,        ///< the least value is kept as an offset, and the codes span the rest
  zero_point,   ///< the same, with the offset rounded to a code
};

/// Where a global scale comes from, if not from the coding: the checkpoint's `input_scale` of the
/// matrix, or the largest of its stack.
enum class StoredScale { none, own, largest };

/// Each value becomes code · block scale · global scale.
struct Coding {
  Format codes = f32;
  Index block = 0;  ///< zero for no block scale
  Format scale = f32;
  /// Off: the codes are found first, and only then is the scale rounded.
  bool codes_follow_rounding = false;
  /// Empty: the one that maps the row's largest block scale to the largest of its format.
  std::optional<float> global_scale = 1.0F;
  ScaleFit fit = ScaleFit::peak;
  /// Each so many values are coded after a Walsh-Hadamard rotation, and turned back. Zero for none.
  Index hadamard = 0;
  StoredScale stored_scale = StoredScale::none;

  bool operator==(const Coding&) const = default;
  bool is_none() const { return codes == f32; }
  bool has_power_scales() const {
    return fit == ScaleFit::power_above || fit == ScaleFit::power_below;
  }
  bool is_plain() const { return fit == ScaleFit::peak && hadamard == 0; }
  constexpr Coding rotated(Index size) const {
    Coding coding = *this;
    coding.hadamard = size;
    return coding;
  }
};

/// What the specification does to the inputs of FP8 experts.
constexpr Coding fp8_blocks{e4m3, fp8_block};
constexpr Coding int8_blocks{int8, 32};
constexpr Coding nvfp4_blocks{e2m1, 16, e4m3, true, std::nullopt};
constexpr Coding mxfp4_blocks{e2m1, 32, f32, true, 1.0F, ScaleFit::power_below};
constexpr Coding mxfp8_blocks{e4m3, 32, f32, true, 1.0F, ScaleFit::power_below};
constexpr Coding fp8_e8m0_blocks{e4m3, fp8_block, f32, true, 1.0F, ScaleFit::power_above};

// The types of ggml.
constexpr Coding q8_0_blocks{int8, 32, f16};
constexpr Coding q5_0_blocks{int5, 32, f16, false, 1.0F, ScaleFit::signed_peak};
constexpr Coding q5_1_blocks{int5, 32, f16, false, 1.0F, ScaleFit::range};
constexpr Coding q4_0_blocks{int4, 32, f16, false, 1.0F, ScaleFit::signed_peak};
constexpr Coding q4_1_blocks{int4, 32, f16, false, 1.0F, ScaleFit::range};
/// What llama.cpp rotates at a time before it caches a head of 192.
constexpr Index ggml_hadamard = 64;

/// The usual ways to keep a cache in 4 bits.
std::vector<Coding> four_bit_codings();

/// Replaces exact values by what the coding makes of them.
void encode_exact(const Coding& coding, std::span<float> x);

/// A smaller block is scaled as if it reached this.
constexpr float least_magnitude = 1e-10F;

}  // namespace step5::oracle
