// How a port narrows an operand before a product: a cache's type, or quantised activations.
#pragma once

#include <optional>

#include "conformance/oracle/format.hpp"
#include "ref_cpu/formats/numbers.hpp"

namespace step5::oracle {

/// A block that holds a token's whole input, or a whole head.
constexpr Index whole_row = Index{1} << 40;

/// Each value becomes code · block scale · global scale. A block's scale maps its largest magnitude
/// to the largest code.
struct Coding {
  Format codes = f32;
  Index block = 0;  ///< zero for no block scale
  Format scale = f32;
  /// Off: the codes are found first, and only then is the scale rounded.
  bool codes_follow_rounding = false;
  /// Empty: the one that maps the row's largest block scale to the largest of its format.
  std::optional<float> global_scale = 1.0F;

  bool operator==(const Coding&) const = default;
  bool is_none() const { return codes == f32; }
};

/// What the specification does to the inputs of FP8 experts.
constexpr Coding fp8_blocks{e4m3, fp8_block};
constexpr Coding int8_blocks{int8, 32};
constexpr Coding nvfp4_blocks{e2m1, 16, e4m3, true, std::nullopt};

/// A smaller block is scaled as if it reached this.
constexpr float least_magnitude = 1e-10F;

}  // namespace step5::oracle
